"""A linear layer's product, outside autograd, by the library that is fastest at it."""

import os

import torch
import torch.nn.functional as F

HAS_MKL_AND_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
# oneDNN compiles a kernel for each shape, which a smaller product does not repay.
LEAST_MULTIPLICATIONS, LEAST_ROWS = 2**21, 8

# Every micro-batch has a new length, and by default 1,024 kernels of about 1 MiB would be kept.
for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
    os.environ.setdefault(cache, "96")


def linear(
    inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """As `F.linear`, which on CPU takes MKL; that leaves AVX-512 unused on AMD's processors."""
    rows = inputs.shape[:-1].numel()
    if (
        inputs.is_cpu
        and HAS_MKL_AND_ONEDNN
        and inputs.dtype == torch.float32
        and rows >= LEAST_ROWS
        and rows * weight.numel() >= LEAST_MULTIPLICATIONS
    ):
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return F.linear(inputs, weight, bias)
