"""How numbers and users' text are written, on a terminal and on a page alike."""

import re
from typing import Any

CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def printable(text: str) -> str:
    """Data and model output must not steer the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def amount(parameters: int) -> str:
    for size, suffix in ((10**9, "B"), (10**6, "M"), (10**3, "k")):
        if parameters >= size:
            return f"{parameters / size:.1f}{suffix}"
    return str(parameters)


def engine_name(parallel: dict[str, Any]) -> str:
    if parallel["engine"] == "megatron":
        axes = (f"{axis.upper()} {parallel[axis]}" for axis in ("tp", "pp", "ep"))
        return f"Megatron {' x '.join(axes)}"
    name = f"ZeRO-{parallel['zero']}" if parallel["zero"] else str(parallel["engine"]).upper()
    divided = [f"{axis.upper()} {parallel[axis]}" for axis in ("ep", "cp") if parallel[axis] > 1]
    return f"{name} with {' and '.join(divided)}" if divided else name


def recompute_in_words(recompute: bool, kept_layers: int) -> str:
    kept = f" but for {kept_layers} layer{'s' * (kept_layers > 1)}" * bool(kept_layers)
    return f"recompute on{kept}" if recompute else "recompute off"


def size_text(size: int) -> str:
    unit, name = next((u, n) for u, n in ((2**30, "GiB"), (2**20, "MiB"), (0, "KiB")) if size >= u)
    return f"{size / (unit or 2**10):,.1f} {name}"
