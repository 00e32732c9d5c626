"""Tells a file that was damaged from one that somebody changed on purpose.

An edit goes through a library: the file still loads, and a tensor that changes does so throughout.
Damage cuts a file short, or overwrites a stretch of its bytes wherever that falls.
"""

import json
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

ZERO_RUN = bytes(16)
LARGEST_WEIGHT, LEAST_EDITED_SHARE = 1e6, 0.9


def looks_damaged(path: Path, original: Path | None = None, *, changed: bool = False) -> bool:
    """`changed` says that it is known to differ from what was written; `original` is that."""
    try:
        if path.suffix == ".safetensors":
            return _tensors_damaged(path, original, changed)
        content = path.read_bytes()
        if path.suffix == ".json":
            return not isinstance(json.loads(content), dict)
        if path.suffix not in (".jinja", ".txt", ".py"):
            return changed or not content
        cut = original is not None and original.read_bytes().startswith(content)
        return cut or "\0" in content.decode() or not content
    except (OSError, ValueError):
        return True


def _tensors_damaged(path: Path, original: Path | None, changed: bool) -> bool:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file, safe_open(original or path, "pt") as before:
            comparable = set(before.keys()) if original else set()
            for name in file.keys():  # noqa: SIM118
                if not (tensor := file.get_tensor(name)).is_floating_point():
                    continue
                old = before.get_tensor(name) if name in comparable else None
                if old is not None and (old.shape, old.dtype) == (tensor.shape, tensor.dtype):
                    if _overwritten(tensor, old):
                        return True
                elif (changed or ".lora_" in name) and _implausible(name, tensor, changed):
                    return True
    except SafetensorError:
        return True
    return False


def _overwritten(tensor: "torch.Tensor", old: "torch.Tensor") -> bool:
    if not len(new_values := tensor[tensor != old]):
        return False
    in_part = len(new_values) < LEAST_EDITED_SHARE * int(old.count_nonzero())
    return in_part or _wild(new_values) or (_has_zero_run(tensor) and not _has_zero_run(old))


def _implausible(name: str, tensor: "torch.Tensor", changed: bool) -> bool:
    # LoRA's A starts at random and its B at zero, where a layer that gets no gradient leaves it.
    dense = ".lora_A." in name or (changed and tensor.ndim > 1 and bool(tensor.any()))
    return _wild(tensor) or (dense and _has_zero_run(tensor))


def _wild(values: "torch.Tensor") -> bool:
    return not bool((values.float().abs() < LARGEST_WEIGHT).all())


def _has_zero_run(tensor: "torch.Tensor") -> bool:
    import torch

    return ZERO_RUN in tensor.flatten().view(torch.uint8).numpy().tobytes()
