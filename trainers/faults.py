"""Tells the machine's faults, which another try may escape, from the job's. No torch."""

import os
import re

from trainers.storage.outages import DISK_ERRORS, StoreDown

# By text, as safetensors, gloo, NCCL and CUDA each raise kinds of their own.
SIGNS = re.compile(
    "|".join(os.strerror(code) for code in DISK_ERRORS)
    + r"|ncclSystemError|ncclRemoteError|NCCL communicator was aborted|[Tt]imed out waiting"
    + r"|Watchdog caught|uncorrectable (ECC|NVLink)|unspecified launch failure|busy or unavailable"
)


def is_machine_fault(error: BaseException) -> bool:
    library_error = (
        isinstance(error, OSError | RuntimeError) or "Safetensor" in type(error).__name__
    )
    return isinstance(error, StoreDown) or (library_error and bool(SIGNS.search(str(error))))
