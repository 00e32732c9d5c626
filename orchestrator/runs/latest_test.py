"""Which of a run's tests speaks for its delivered adapter."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from orchestrator.runs.record import Record
from orchestrator.runs.scores import EvalScores, Scores


@dataclass(frozen=True)
class Evals:
    current: dict[str, EvalScores]
    """Those that `raysft eval` made of the delivered weights, by their folders' names, the newest last."""
    others: int
    """How many more are of other weights, such as an earlier best step."""


def read_evals(folder: Path, record: Record) -> Evals:
    files = sorted(folder.glob("evals/*/scores.json"), key=lambda file: file.stat().st_mtime)
    found = [(file.parent.name, scores) for file in files if (scores := EvalScores.read(file))]
    # A copy of the folder has other times.
    found.sort(key=lambda pair: pair[1].taken or 0)
    current = {name: scores for name, scores in found if scores.is_of(record.best, name)}
    return Evals(current, len(found) - len(current))


def latest_of(record: Record, evals: Iterable[Scores]) -> Scores | None:
    """The newest; but first one that can give a verdict."""
    tests = [one for one in (record.blind_test, *evals) if one][::-1]
    blind = (one for one in tests if one.rows and not (one.leaked_rows or record.leaked_rows(one)))
    return next(blind, tests[0] if tests else None)


def latest_test(folder: Path, record: Record) -> Scores | None:
    return latest_of(record, read_evals(folder, record).current.values())
