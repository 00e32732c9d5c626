"""Measures a worker's memory."""

import resource
import sys

import psutil
import torch


def capacity_bytes(device: torch.device) -> int:
    return psutil.virtual_memory().total if device.type == "cpu" else torch.cuda.mem_get_info()[1]


def peak_bytes(device: torch.device) -> int:
    """On a GPU, tensors since the job began; on CPU, the process's resident set since it began."""
    if device.type != "cpu":
        return torch.cuda.max_memory_allocated()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024
