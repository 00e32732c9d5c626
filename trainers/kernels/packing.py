"""Formats in which a frozen expert's weight is one line of bytes, so that it shards like any tensor."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F

from trainers.job import UNPACKED_AT_ONCE

NF4_BLOCK, NF4_SCALE_BLOCK = 64, 256
FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
EXPONENT_BIAS = 127


@dataclass(frozen=True)
class Packing(ABC):
    shape: tuple[int, ...]
    """Of one expert's weight."""
    dtype: torch.dtype
    """That it is unpacked to."""

    def unpack(self, lines: torch.Tensor) -> torch.Tensor:
        weights = lines.new_empty(len(lines), *self.shape, dtype=self.dtype)
        experts = max(1, UNPACKED_AT_ONCE // math.prod(self.shape))
        for part, into in zip(lines.split(experts), weights.split(experts), strict=True):
            self._unpack(part, into)
        return weights

    @abstractmethod
    def _unpack(self, lines: torch.Tensor, into: torch.Tensor) -> None: ...


@dataclass(frozen=True)
class Nf4(Packing):
    """With double quantization: what bitsandbytes makes of each expert's matrix by itself."""

    def pack(self, weight: torch.Tensor) -> torch.Tensor:
        from bitsandbytes.functional import quantize_4bit

        weight = weight.to(self.dtype).contiguous()
        values, state = quantize_4bit(weight, None, None, NF4_BLOCK, True, "nf4")
        return _line(values, state.absmax, state.state2.absmax, state.offset)

    def _unpack(self, lines: torch.Tensor, into: torch.Tensor) -> None:
        from bitsandbytes.functional import QuantState, dequantize_4bit

        blocks = (size := math.prod(self.shape)) // NF4_BLOCK
        values, codes, floats = lines.tensor_split([size // 2, size // 2 + blocks], 1)
        floats = _viewed(floats, torch.float32)
        ranges = floats[:, :-1].repeat_interleave(NF4_SCALE_BLOCK, 1)[:, :blocks]
        scales = _scale_table(lines.device)[codes.int()] * ranges + floats[:, -1:]
        # One block in a row: the kernel for CPUs is wrong where a block spans rows.
        shape = torch.Size([len(lines) * blocks, NF4_BLOCK])
        state = QuantState(scales.flatten(), shape, None, NF4_BLOCK, "nf4", self.dtype)
        into.view(shape).copy_(dequantize_4bit(values.reshape(-1, 1), state))


@dataclass(frozen=True)
class Scaled(Packing):
    """FP8, or FP4 with two values in a byte, and a scale for each block: as published files hold it."""

    value_dtype: torch.dtype
    scale_dtype: torch.dtype
    grid: tuple[int, ...]
    """The number of blocks in each direction."""
    transposed: bool
    """Whether the values and the grid are those of the weight's transpose."""

    def pack(self, values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        return _line(values, scales)

    def _unpack(self, lines: torch.Tensor, into: torch.Tensor) -> None:
        values, scales = lines.tensor_split([-math.prod(self.grid) * self.scale_dtype.itemsize], 1)
        if self.value_dtype == torch.int8:
            values = F.embedding(values.int(), _fp4_pairs(lines.device))
        else:
            values = values.view(self.value_dtype).float()
        if self.scale_dtype in (torch.uint8, torch.float8_e8m0fnu):
            scales = (scales.float() - EXPONENT_BIAS).exp2()
        else:
            scales = _viewed(scales, self.scale_dtype).float()
        (rows, columns), into = self.grid, into.mT if self.transposed else into
        blocks = into.unflatten(2, (columns, -1)).unflatten(1, (rows, -1))
        torch.mul(values.view_as(blocks), scales.view(-1, rows, 1, columns, 1), out=blocks)


def _line(*tensors: torch.Tensor) -> torch.Tensor:
    return torch.cat([tensor.flatten().view(torch.uint8) for tensor in tensors])


def _viewed(columns: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy is aligned."""
    return columns.clone(memory_format=torch.contiguous_format).view(dtype)


@cache
def _scale_table(device: torch.device) -> torch.Tensor:
    from bitsandbytes.functional import create_dynamic_map

    table: torch.Tensor = create_dynamic_map()
    return table.to(device)


@cache
def _fp4_pairs(device: torch.device) -> torch.Tensor:
    """The two values of each byte, the low half's first."""
    values = [sign * magnitude for sign in (1.0, -1.0) for magnitude in FP4_MAGNITUDES]
    return torch.tensor([(low, high) for high in values for low in values], device=device)
