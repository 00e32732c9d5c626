"""served.json: the blind test through a server, beside the run's own."""

from typing import Literal

from orchestrator.runs.documents import Document, Part
from orchestrator.runs.scores import Gain


class Cause(Part):
    name: Literal["template", "stop_token", "adapter", "quantization"]
    evidence: str


class ServedScores(Document):
    endpoint: str
    model: str
    rows: int
    base: dict[str, float]
    adapter: dict[str, float]
    served: dict[str, float]
    change: dict[str, Gain]
    """From the adapter's own score to the served one."""
    same_answers: float
    """The share of the served answers that are the run's own, letter for letter."""
    causes: list[Cause]
    passed: bool
    predictions: str
