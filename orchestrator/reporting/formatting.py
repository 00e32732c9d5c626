"""How numbers and settings are written on a page."""

import json
from typing import Any

from orchestrator.evaluation.metrics import metric
from orchestrator.runs.scores import Gain
from orchestrator.wording import printable


def loss(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:.4f}" if 1e-3 <= value < 1e4 or not value else f"{value:.2e}"


def score(value: float, name: str) -> str:
    return format(value, metric(name).format)


def change(value: float, name: str) -> str:
    return f"{100 * value:+.1f}" if metric(name).is_rate else f"{value:+.3f}"


def gain_with_interval(gain: Gain, name: str) -> str:
    size, low, high = (change(part, name) for part in (gain.gain, gain.low, gain.high))
    return f"{size}{' points' if metric(name).is_rate else ''} (95% interval {low} to {high})"


def setting(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 100 else f"{value:g}"
    if isinstance(value, list):
        return ", ".join(map(setting, value)) or "[]"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def clipped(text: str, most: int) -> str:
    """Keeps both ends: a long prompt's question is at its end."""
    text = printable(text.replace("\r\n", "\n"))
    if len(text) <= most + 50:
        return text
    return f"{text[: most // 2]}\n[{len(text) - most:,} characters left out]\n{text[-most // 2 :]}"
