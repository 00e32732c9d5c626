"""The blind test's scores, as the record and evals/*/scores.json hold them."""

import hashlib
import json
from typing import Any, Self

from pydantic import Field, model_validator

from orchestrator.runs.documents import Document, Part
from orchestrator.runs.parts import Best, RecordedSplit

# The first release stored no `best` with an eval. It ended the folder's name with a digest of these
# versions, the test, the settings, the dtype and the record's `best`.
FIRST_VERSIONS, FIRST_DTYPES = (2, 1), ("auto", "float32", "bfloat16", "float16")


class Gain(Part):
    """The mean, and its 95% interval."""

    gain: float
    low: float
    high: float


class Confusion(Part):
    field: str
    expected: str
    given: str
    count: int


class Confusions(Part):
    base: list[Confusion]
    adapter: list[Confusion]


class Undecided(Part):
    """Answers that were cut off before they were right or wrong."""

    base: int
    adapter: int


class Judging(Part):
    """The counts after `scored` are of prompts that have no score, by the first cause."""

    model: str
    scored: int
    rate_limited: int = 0
    timed_out: int = 0
    unreadable: int = 0
    failed: int = 0

    def in_words(self) -> str | None:
        counts = {
            name: n for name, n in vars(self).items() if name not in ("model", "scored") and n
        }
        causes = ", ".join(f"{n:,} {name.replace('_', ' ')}" for name, n in counts.items())
        return (
            f"The judge scored {self.scored:,} prompts. Not scored: {causes}." if causes else None
        )


class Scores(Part):
    """Of the test, or of its regression set."""

    rows: int
    """Rows that share a prompt count once, and so do a conversation's turns."""
    base: dict[str, float]
    adapter: dict[str, float]
    gain: dict[str, Gain]
    confusions: Confusions
    seen_rows: int | None = None
    """Left out because training saw their prompts. The first release left none out."""
    leaked_rows: int = 0
    """Only a report sets it, from `Record.leaked_rows`."""
    unscored_fields: list[str] = Field(default_factory=list)
    undecided: Undecided = Undecided(base=0, adapter=0)
    worse: list[str] = Field(default_factory=list)
    turns: int | None = None
    """The answers that were scored, if a row has several."""
    few_rows: list[str] = Field(default_factory=list)
    """Metrics that apply to less than half of the answers that have a reference."""
    over_other_references: Gain | None = None
    """How much higher the adapter's chrF is with a prompt's own references than with another's."""
    judge: Judging | None = None
    max_new_tokens: int | None = None
    data: RecordedSplit | None = None
    regression: "Scores | None" = None
    start: "Scores | None" = None
    """The same rows again, with the adapter that training started from as the `base`."""

    @model_validator(mode="after")
    def _has_both_sides(self) -> Self:
        if not {*self.gain, *self.worse} <= self.base.keys() & self.adapter.keys():
            raise ValueError("has a gain without its two scores")
        return self


class EvalScores(Scores, Document):
    """scores.json, which `raysft eval` writes."""

    KIND = "the JSON that raysft wrote"
    REMEDY = "Delete its folder; `raysft eval` makes it again."

    data: RecordedSplit
    best: Best | None = None
    """The weights that were tested; null if they had been edited."""
    settings: dict[str, Any]
    predictions: str
    taken: float | None = None
    """In seconds since 1970. The first release noted none."""

    def is_of(self, best: Best | None, folder: str) -> bool:
        """`folder` is the name of the one that holds the file."""
        if best is None:
            return False
        if "best" in self.model_fields_set:
            return self.best == best
        test = [*FIRST_VERSIONS, self.data.input_sha256, self.settings]
        described = (json.dumps([*test, d, best.document()], sort_keys=True) for d in FIRST_DTYPES)
        return any(folder.endswith(hashlib.sha256(d.encode()).hexdigest()[:8]) for d in described)
