"""Measures a worker's memory, and keeps it from creeping."""

import ctypes
import platform
import resource
import sys

import psutil
import torch

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -2, -3, -4


def return_freed_tensors() -> None:
    """glibc learns to keep blocks of up to 32 MiB, and shards strewn among them pin them all."""
    _tune_malloc(
        {M_MMAP_THRESHOLD: 2**20, M_MMAP_MAX: 2**16, M_TRIM_THRESHOLD: 2**17, M_TOP_PAD: 2**17}
    )


def keep_freed_tensors() -> None:
    """Otherwise each step on CPU gives its activations back to the system, and faults them in again."""
    _tune_malloc({M_MMAP_MAX: 0, M_TRIM_THRESHOLD: 2**31 - 1, M_TOP_PAD: 2**26})


def _tune_malloc(settings: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for setting, value in settings.items():
            ctypes.CDLL(None).mallopt(setting, value)


def capacity_bytes(device: torch.device) -> int:
    return psutil.virtual_memory().total if device.type == "cpu" else torch.cuda.mem_get_info()[1]


def peak_bytes(device: torch.device) -> int:
    """On a GPU, tensors since the job began; on CPU, the process's resident set since it began."""
    if device.type != "cpu":
        return torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
