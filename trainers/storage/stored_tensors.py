"""The tensors in a model's files, read one at a time; FP8 and FP4 ones as the values that they stand for."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from trainers.events import WorkerError

WIDE = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
# Some FP8 models keep their experts in FP4, two values to a byte.
PACKED = "I8"
BLOCKS = "_blocks"


class StoredTensors:
    def __init__(self, paths: Sequence[Path], *, quantized: bool = False) -> None:
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, torch.Size] = {}
        self.dtypes: dict[str, torch.dtype | None] = {}
        """None for all but floats of 16 or 32 bits."""
        self.scales: dict[str, str] = {}
        self._lacking: dict[str, str] = {}
        """The scales that quantized tensors should have beside them."""
        self.transposed: set[str] = set()
        self._open: dict[Path, Any] = {}
        kinds = {}
        for path in paths:
            for name in (file := self._file(path)).keys():  # noqa: SIM118
                header = file.get_slice(name)
                self.files[name], self.shapes[name] = path, torch.Size(header.get_shape())
                kinds[name] = header.get_dtype()
                self.dtypes[name] = WIDE.get(kinds[name])
            self.release()
        if quantized:
            self._pair_scales(kinds)
            self._pair_blocks()

    def _pair_blocks(self) -> None:
        """gpt-oss's experts in MXFP4. They stand for a weight that is transposed."""
        for blocks in [name for name in self.shapes if name.endswith(BLOCKS)]:
            name, (experts, rows, *columns) = blocks.removesuffix(BLOCKS), self.shapes.pop(blocks)
            if self.shapes.pop(scales := f"{name}_scales", None) is None:
                raise self._unscaled(blocks, scales)
            self.shapes[name] = torch.Size([experts, 2 * math.prod(columns), rows])
            self.files[name], self.dtypes[name], self.scales[name] = (
                self.files[blocks],
                None,
                scales,
            )
            self.transposed.add(name)

    def check_scales(self) -> None:
        for name, scales in self._lacking.items():
            raise self._unscaled(name, scales)

    def _unscaled(self, name: str, scales: str) -> WorkerError:
        return WorkerError(
            f"{self.files[name]}: {name} is quantized, and {scales} is not beside it. raysft cannot "
            "read this kind of file. Use the unquantized model."
        )

    def _pair_scales(self, kinds: dict[str, str]) -> None:
        for name, kind in kinds.items():
            if not kind.startswith(("F8_E4", "F8_E5", PACKED)):
                continue
            candidates = (f"{name}_scale_inv", f"{name.removesuffix('weight')}scale")
            if (scale := next((c for c in candidates if c in kinds), None)) is None:
                self._lacking[name] = candidates[0]
                continue
            self.scales[name] = scale
            if kind == PACKED:
                *rows, columns = self.shapes[name]
                self.shapes[name] = torch.Size([*rows, 2 * columns])
        unused = [name for name in kinds if name.endswith("activation_scale")]
        for name in (*self.scales.values(), *unused):
            del self.shapes[name]

    @property
    def commonest_dtype(self) -> torch.dtype:
        sizes: Counter[torch.dtype] = Counter()
        for name, shape in self.shapes.items():
            if dtype := self.dtypes[name]:
                sizes[dtype] += shape.numel()
        return max(sizes, key=sizes.__getitem__, default=torch.bfloat16)

    def read(self, name: str, expert: int | None = None) -> torch.Tensor:
        """The result may be the file's own memory: do not write to it."""
        if name in self._lacking:
            raise self._unscaled(name, self._lacking[name])
        if name not in self.scales:
            return self._raw(name, expert)
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        tensor, scales = self.read_quantized(name, expert)
        scales = scales.float() if scales.is_floating_point() else scales
        pair = {"weight$": tensor, "weight_scale_inv": scales}
        weight: torch.Tensor = Fp8Dequantize(None).convert(pair)["weight"]
        return weight.mT.contiguous() if name in self.transposed else weight

    def read_quantized(self, name: str, expert: int | None) -> tuple[torch.Tensor, torch.Tensor]:
        """The values as they are stored, and their scales."""
        scales = self._raw(self.scales[name], expert)
        if name in self.transposed:
            return self._raw(name + BLOCKS, expert).flatten(-2).view(torch.int8), scales
        return self._raw(name, expert), scales

    def release(self) -> None:
        """Pages that were read stay in this process's memory for as long as their file is open."""
        self._open.clear()

    def _raw(self, name: str, expert: int | None) -> torch.Tensor:
        file = self._file(self.files[name])
        return file.get_tensor(name) if expert is None else file.get_slice(name)[expert]

    def _file(self, path: Path) -> Any:
        if path not in self._open:
            try:
                self._open[path] = safe_open(path, "pt")
            except (OSError, SafetensorError) as error:
                raise WorkerError(f"{path} cannot be read ({error}). Copy it again.") from None
        return self._open[path]
