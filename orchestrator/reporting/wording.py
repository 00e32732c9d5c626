"""How numbers and settings are written on a page."""

import json
from typing import Any

from orchestrator.runs.scores import Gain
from orchestrator.wording import metric_format, printable


def loss(value: float | None) -> str:
    if value is None:
        return "none"
    return f"{value:.4f}" if 1e-3 <= value < 1e4 or not value else f"{value:.2e}"


def score(value: float, metric: str) -> str:
    """A scorer's numbers need not be fractions."""
    return format(value, metric_format(metric))


def change(value: float, metric: str) -> str:
    return f"{value:+.3f}" if metric.startswith("scorer.") else f"{100 * value:+.1f}"


def gain_with_interval(gain: Gain, metric: str) -> str:
    size, low, high = (change(part, metric) for part in (gain.gain, gain.low, gain.high))
    unit = "" if metric.startswith("scorer.") else " points"
    return f"{size}{unit} (95% interval {low} to {high})"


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
