"""The tensors in a model's files, read one at a time; quantized ones as the values that they stand for."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from trainers.events import WorkerError
from trainers.storage.quantized_formats import Format, Layer, QuantizedWeight, format_of

WIDE = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}
# Some FP8 models keep their experts in FP4, two values to a byte.
PACKED = "I8"
BLOCKS = "_blocks"
# For servers that quantize activations or the cache too, which training does not.
SERVING_SCALES = (
    ".input_scale",
    ".input_zero_point",
    ".input_global_scale",
    ".k_scale",
    ".v_scale",
)
# AWQ may scale a layer's input as it runs.
INPUT_SCALES = (".act.scales", ".pre_quant_scale", ".weight_g_idx")


class StoredTensors:
    def __init__(
        self, paths: Sequence[Path], quantization: Mapping[str, Any] | None = None
    ) -> None:
        """`quantization` is the model's `quantization_config`."""
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, torch.Size] = {}
        self.dtypes: dict[str, torch.dtype | None] = {}
        """None for all but floats of 16 or 32 bits."""
        self.scales: dict[str, str] = {}
        """Of the FP8 and MXFP4 weights that transformers can unpack."""
        self.quantized: dict[str, QuantizedWeight] = {}
        """All other quantized weights."""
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
        if form := format_of(quantization):
            self._gather_parts(form, kinds)
        elif quantization:
            self._pair_scales(kinds)
            self._pair_blocks()

    def is_quantized(self, name: str) -> bool:
        return name in self.scales or name in self.quantized

    def _gather_parts(self, form: Format, kinds: dict[str, str]) -> None:
        marks = [f".{mark}" for mark in form.marks]
        layers: dict[str, dict[str, torch.Size]] = {
            name.removesuffix(mark): {} for name in kinds for mark in marks if name.endswith(mark)
        }
        for name, kind in kinds.items():
            if name.endswith(INPUT_SCALES):
                raise WorkerError(
                    f"{self.files[name]}: raysft cannot apply {name}. Use the unquantized model."
                )
            owners = (name.rsplit(".", depth)[0] for depth in (1, 2, 3))
            if (
                owner := next(filter(layers.__contains__, owners), None)
            ) and name != f"{owner}.bias":
                layers[owner][name.removeprefix(f"{owner}.")] = self.shapes.pop(name)
            elif name.endswith(SERVING_SCALES):
                del self.shapes[name]
            elif kind.startswith(("F8", "I8", "U8")):
                self._lacking[name] = f"{name.removesuffix('.weight')}{marks[0]}"
        for owner, shapes in layers.items():
            name, largest = f"{owner}.weight", max(shapes, key=lambda part: shapes[part].numel())
            weight = form.weight(Layer(owner, shapes, partial(self._part, owner)))
            self.quantized[name], self.shapes[name], self.dtypes[name] = weight, weight.shape, None
            self.files.setdefault(name, self.files[f"{owner}.{largest}"])
        self.release()

    def _part(self, owner: str, part: str) -> torch.Tensor:
        return self._raw(f"{owner}.{part}", None)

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
        if quantized := self.quantized.get(name):
            return quantized.unpack(quantized.read()).contiguous()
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
