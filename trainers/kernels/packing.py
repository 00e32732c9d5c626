"""Formats in which a frozen weight is one line of bytes, so that it shards like any tensor."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch

from trainers.job import UNPACKED_AT_ONCE
from trainers.storage.quantized_formats import Parts, QuantizedWeight, fp4_values

NF4_BLOCK, NF4_SCALE_BLOCK = 64, 256
EXPONENT_BIAS, PART_ALIGNMENT = 127, 16


@dataclass(frozen=True)
class Packing(ABC):
    shape: tuple[int, ...]
    """Of a linear layer's weight, or of one expert's."""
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
        fp4 = self.value_dtype == torch.int8
        values = fp4_values(values) if fp4 else values.view(self.value_dtype).float()
        if self.scale_dtype in (torch.uint8, torch.float8_e8m0fnu):
            scales = (scales.float() - EXPONENT_BIAS).exp2()
        else:
            scales = _viewed(scales, self.scale_dtype).float()
        (rows, columns), into = self.grid, into.mT if self.transposed else into
        blocks = into.unflatten(2, (columns, -1)).unflatten(1, (rows, -1))
        torch.mul(values.view_as(blocks), scales.view(-1, rows, 1, columns, 1), out=blocks)


@dataclass(frozen=True)
class _Piece:
    rows: int
    parts: tuple[tuple[str, torch.dtype, torch.Size, int], ...]
    """Each with the byte that it begins at."""
    batches: bool
    unpack: Callable[[Parts], torch.Tensor] = field(compare=False)

    def parts_in(self, lines: torch.Tensor) -> Parts:
        return {
            name: lines[..., start : start + shape.numel() * dtype.itemsize]
            .view(dtype)
            .view((*lines.shape[:-1], *shape))
            for name, dtype, shape, start in self.parts
        }


@dataclass(frozen=True)
class Verbatim(Packing):
    """The tensors of files that were quantized beforehand, end to end."""

    pieces: tuple[_Piece, ...]
    """The stored weights that make its rows: an expert's gate, and its up projection."""

    @classmethod
    def of(
        cls, weights: Sequence[QuantizedWeight], dtype: torch.dtype
    ) -> tuple["Verbatim", torch.Tensor]:
        """With the line."""
        pieces, chunks, end = [], [], 0
        for weight in weights:
            parts = []
            for name, tensor in weight.read().items():
                parts.append((name, tensor.dtype, tensor.shape, end))
                chunks += [tensor, torch.zeros(-tensor.nbytes % PART_ALIGNMENT, dtype=torch.uint8)]
                end += tensor.nbytes + len(chunks[-1])
            pieces.append(_Piece(weight.shape[0], tuple(parts), weight.batches, weight.unpack))
        shape = (sum(piece.rows for piece in pieces), *weights[0].shape[1:])
        return cls(shape, dtype, tuple(pieces)), _line(*chunks)

    def _unpack(self, lines: torch.Tensor, into: torch.Tensor) -> None:
        rows = into.split([piece.rows for piece in self.pieces], 1)
        for piece, own in zip(self.pieces, rows, strict=True):
            for line, weight in [(lines, own)] if piece.batches else zip(lines, own, strict=True):
                weight.copy_(piece.unpack(piece.parts_in(line)))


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
