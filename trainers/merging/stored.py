"""The tensors in a model's files, read one at a time; FP8 ones as the values that they stand for."""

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


class StoredTensors:
    def __init__(self, paths: Sequence[Path], *, fp8: bool = False) -> None:
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, torch.Size] = {}
        self.dtypes: dict[str, torch.dtype | None] = {}
        """None for all but floats of 16 or 32 bits."""
        self.scales: dict[str, str] = {}
        self._open: dict[Path, Any] = {}
        kinds = {}
        for path in paths:
            for name in (file := self._file(path)).keys():  # noqa: SIM118
                header = file.get_slice(name)
                self.files[name], self.shapes[name] = path, torch.Size(header.get_shape())
                kinds[name] = header.get_dtype()
                self.dtypes[name] = WIDE.get(kinds[name])
            self.release()
        if fp8:
            self._pair_scales(kinds)

    def _pair_scales(self, kinds: dict[str, str]) -> None:
        for name, kind in kinds.items():
            if not kind.startswith(("F8_E4", "F8_E5", PACKED)):
                continue
            candidates = (f"{name}_scale_inv", f"{name.removesuffix('weight')}scale")
            if (scale := next((c for c in candidates if c in kinds), None)) is None:
                raise WorkerError(
                    f"{self.files[name]}: {name} is quantized, and {candidates[0]} is not beside "
                    "it. This kind of file cannot be merged into; export the adapter instead."
                )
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
        tensor = self._raw(name, expert)
        if name not in self.scales:
            return tensor
        from transformers.integrations.finegrained_fp8 import Fp8Dequantize

        scales = self._raw(self.scales[name], expert)
        scales = scales.float() if scales.is_floating_point() else scales
        pair = {"weight$": tensor, "weight_scale_inv": scales}
        return Fp8Dequantize(None).convert(pair)["weight"]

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
