"""Tells from outside whether a model's download, or its loading, is getting anywhere."""

import os
import resource
from contextlib import suppress
from pathlib import Path

import psutil

from trainers.job import ModelSpec
from trainers.storage.stores import cache_folder

# An idle process's memory moves by less.
MEMORY_GRAIN = 2**22


def download_mark(spec: ModelSpec) -> int:
    """Changes while the download advances. It looks at the cache, because the process that holds
    the lock and does the work may be another job's; and at memory, where the hub's client gathers
    a file's parts."""
    written = 0
    for folder, _, names in os.walk(_cache_of(spec)):
        for name in names:
            with suppress(OSError):  # A finished file is renamed.
                status = Path(folder, name).stat()
                written += status.st_size + status.st_blocks  # Parts may be written out of order.
    return hash((written, _resident()))


def reading_mark() -> int:
    """Changes while this process reads files, mapped ones too, in whichever thread."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return hash((usage.ru_majflt, usage.ru_inblock, _resident()))


def _cache_of(spec: ModelSpec) -> Path:
    if spec.hub_id:
        from huggingface_hub import constants  # Not before a worker has set its environment.

        return Path(constants.HF_HUB_CACHE) / f"models--{spec.hub_id.replace('/', '--')}"
    return cache_folder() / "copies" / spec.folder.parent.name


def _resident() -> int:
    return psutil.Process().memory_info().rss // MEMORY_GRAIN
