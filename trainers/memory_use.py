"""Measures a worker's memory, and keeps it from creeping."""

import ctypes
import platform
import resource
import sys

import psutil
import torch

M_MMAP_THRESHOLD = -3


def return_freed_tensors() -> None:
    """glibc learns to keep blocks of up to 32 MiB, and shards strewn among them pin them all."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**20)


def capacity_bytes(device: torch.device) -> int:
    return psutil.virtual_memory().total if device.type == "cpu" else torch.cuda.mem_get_info()[1]


def peak_bytes(device: torch.device) -> int:
    """On a GPU, tensors since the job began; on CPU, the process's resident set since it began."""
    if device.type != "cpu":
        return torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
