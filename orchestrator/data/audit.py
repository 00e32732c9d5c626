"""What a split's rows are like: their lengths, their repeats, and their overlap with training."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data import cache
from orchestrator.data.similarity import near_duplicates
from orchestrator.data.tokens import metadata
from orchestrator.data.tokens.splits import Split
from orchestrator.files import findings
from trainers.batching.tokens import TokenFile

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "max": 100}
MOST_EXAMPLES = 5
LENGTH_SHARE, CHANCE_DEVIATIONS = 2 / 3, 2.6
# Raise it when the same rows would give other leaks, so that no cache serves the old ones.
LEAK_RULES = 2
RowPairs = list[tuple[int, int]]


@dataclass(frozen=True)
class Finding:
    count: int
    examples: list[list[str]]
    """The place of a row, and of the row that it matches."""

    @classmethod
    def of(cls, pairs: RowPairs, split: Split, other: Split) -> "Finding":
        shown = pairs[:MOST_EXAMPLES]
        places = split.places(a for a, _ in shown), other.places(b for _, b in shown)
        return cls(len(pairs), [list(pair) for pair in zip(*places, strict=True)])


@dataclass(frozen=True)
class PairFindings:
    equal: int
    """Pairs whose answers have the same tokens."""
    equal_examples: list[str]
    chosen_longer: int
    chosen_shorter: int

    @classmethod
    def of(cls, split: Split, originals: np.ndarray) -> "PairFindings":
        """`originals` are the rows that are no repeats."""
        file = TokenFile(split.tokens)
        gaps = np.subtract(*file.labelled_counts.reshape(-1, 2)[originals].T)
        equal = [
            row
            for row in originals[gaps == 0].tolist()
            if np.array_equal(
                file.sequence(2 * row).input_ids, file.sequence(2 * row + 1).input_ids
            )
        ]
        places = split.places(equal[:MOST_EXAMPLES])
        return cls(len(equal), places, int((gaps > 0).sum()), int((gaps < 0).sum()))

    @property
    def prefers_a_length(self) -> bool:
        """Clearly, and beyond chance."""
        lead, pairs = (
            abs(self.chosen_longer - self.chosen_shorter),
            self.chosen_longer + self.chosen_shorter,
        )
        return bool(lead > max((2 * LENGTH_SHARE - 1) * pairs, CHANCE_DEVIATIONS * pairs**0.5))


@dataclass(frozen=True)
class Audit:
    lengths: dict[str, int]
    """Percentiles of the rows' tokens, before `max_length` cuts or drops any."""
    lost_labelled_tokens: int
    duplicates: Finding
    """Rows that repeat an earlier one."""
    conflicts: Finding
    """Prompts with more than one answer."""
    exact_leaks: Finding | None
    near_leaks: Finding | None
    pairs: PairFindings | None = None

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def audit(split: Split, train: Split) -> Audit:
    lengths, repeats, prompts, answers = metadata.read_columns(
        split.metadata, "length", "repeat", "prompt", "answer"
    )
    dropped = split.counts.dropped_lengths
    lost = np.repeat(np.array([*map(int, dropped)], dtype=np.int64), [*dropped.values()] or 0)
    every = np.concatenate([lengths[~repeats], lost])
    duplicates, conflicts = repeats_among(np.flatnonzero(~repeats), prompts, answers)
    leaks = [None, None] if split is train else _leaks(split, train)
    exact, near = (None if pairs is None else Finding.of(pairs, split, train) for pairs in leaks)
    all_pairs = split.counts.paired and split.name != "test"
    return Audit(
        {
            name: int(np.percentile(every, p, method="inverted_cdf"))
            for name, p in PERCENTILES.items()
        },
        split.counts.lost_labels,
        Finding.of(duplicates, split, split),
        Finding.of(conflicts, split, split),
        exact,
        near,
        pairs=PairFindings.of(split, np.flatnonzero(~repeats)) if all_pairs else None,
    )


def repeats_among(
    rows: np.ndarray, prompts: np.ndarray, answers: np.ndarray
) -> tuple[RowPairs, RowPairs]:
    """Each duplicate with the row before it; and for each prompt, two rows whose answers differ."""
    order = rows[np.lexsort((answers[rows], prompts[rows]))]
    later, earlier = order[1:], order[:-1]
    same_prompt = prompts[later] == prompts[earlier]
    same_answer = answers[later] == answers[earlier]
    differing = np.flatnonzero(same_prompt & ~same_answer & (answers[earlier] != 0))
    once = differing[np.unique(prompts[later[differing]], return_index=True)[1]]

    def pairs(chosen: np.ndarray) -> RowPairs:
        a, b = later[chosen], earlier[chosen]
        return sorted(zip(np.maximum(a, b).tolist(), np.minimum(a, b).tolist(), strict=True))

    return pairs(same_prompt & same_answer), pairs(once)


def _leaks(held: Split, train: Split) -> list[RowPairs]:
    """The held rows whose prompt is in training; and of the others, those that nearly are."""
    key = cache.key_of("leaks", LEAK_RULES, cache.METADATA_VERSION, held.key, train.key)
    if (leaks := findings.recall(key)) is None:
        prompts, wordings, answers = metadata.read_columns(
            held.metadata, "prompt", "wording", "answer"
        )
        theirs = metadata.read_columns(train.metadata, "opening", "prompt", "wording", "answer")
        exact = _matches(prompts, theirs[0]) | _matches(prompts, theirs[1])
        alike = near_duplicates(
            pa.concat_arrays(list(_words(held))), lambda: _words(train), train.counts.kept
        )
        # Prompts of one pattern are alike too, and differ in just what decides the answer.
        near = {row: other for row, other in alike.items() if answers[row] in (0, theirs[3][other])}
        near |= _matches(wordings, theirs[2])
        leaks = [sorted(exact.items()), sorted(p for p in near.items() if p[0] not in exact)]
        findings.remember(key, leaks)
    return list(leaks)


def _words(split: Split) -> Iterator[Any]:
    return (batch["words"] for batch in metadata.batches_of(split.metadata))


def _matches(ours: np.ndarray, theirs: np.ndarray) -> dict[int, int]:
    values, firsts = np.unique(theirs, return_index=True)
    places = np.searchsorted(values, ours).clip(max=len(values) - 1)
    rows = np.flatnonzero(values[places] == ours)
    return dict(zip(rows.tolist(), firsts[places[rows]].tolist(), strict=True))
