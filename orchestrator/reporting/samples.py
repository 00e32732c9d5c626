"""Chooses the answers that are worth reading."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from orchestrator.evaluation.metrics import PAIR_METRIC, label_of, main_metric, metric
from orchestrator.evaluation.scoring import SIDES, harm
from orchestrator.reporting.formatting import clipped, counted, score
from orchestrator.reporting.reading import Line
from orchestrator.reporting.verdict import Tone
from orchestrator.runs.scores import Scores

MOST_SAMPLES, MOST_RIGHT, MOST_TURNS, MOST_CHARACTERS = 30, 3, 8, 2000
MOST_REFERENCES = 2
Tags = list[tuple[Tone, str]]
Tagger = Callable[[Line, str], Tags]


@dataclass(frozen=True)
class Sample:
    source: str
    turns: list[tuple[str, str]]
    expected: str | None
    answers: dict[str, str]
    tags: dict[str, Tags]


@dataclass(frozen=True)
class Selection:
    title: str
    caption: str
    samples: list[Sample]


def answers_to_read(lines: list[Line], scores: Scores) -> list[Selection]:
    """Where scores have degrees, the best answers stand before the worst."""
    name = main_metric(scores, but=PAIR_METRIC) or ""
    scored = [line for line in lines if name in line.scores_of("adapter")]
    if all(line.scores_of("adapter")[name] in (0, 1) for line in scored):
        return [wrong_answers(lines, scores)]
    scored.sort(key=lambda line: line.scores_of("adapter")[name])
    best = min(MOST_RIGHT, len(scored) // 2)
    select, caption = partial(_select, partial(_grade, name)), f"By {label_of(name)}."
    worst = select("Lowest-scoring answers", caption, scored[: len(scored) - best])
    return [*[select("Highest-scoring answers", caption, scored[::-1][:best])] * bool(best), worst]


def wrong_answers(lines: list[Line], scores: Scores) -> Selection:
    """Those that the base had right come first."""
    name = main_metric(scores, but=PAIR_METRIC) or ""
    scored = [line for line in lines if name in line.scores_of("adapter")]
    select = partial(_select, partial(_grade, name))
    if not scored:
        return select("Answers", "Nothing scores these rows.", lines)
    wrong = [line for line in scored if not line.scores_of("adapter")[name]]
    if not wrong:
        scored.sort(key=lambda line: line.scores_of("base").get(name, 0))
        caption = f"None is wrong by {name}, so here are some that are right."
        return select("Answers", caption, scored[:MOST_RIGHT])
    wrong.sort(key=lambda line: name not in _harms(line))
    lost = sum(name in _harms(line) for line in wrong)
    caption = f"{len(wrong):,} of {counted(len(scored), 'row')}, by {name}. "
    caption += f"The base had {f'{lost:,}' if lost else 'none'} of them right."
    return select("Wrong answers", caption, wrong)


def worse_answers(lines: list[Line]) -> Selection:
    """Of the regression set: rows that lost by any measure, or else those answered otherwise."""
    total = counted(len(lines), "row")
    if worse := sorted(filter(_harms, lines), key=lambda line: -sum(_harms(line).values())):
        caption = f"{len(worse):,} of {total} are worse than the base's by some measure."
        return _select(_complaints, "What got worse", caption, worse)
    changed = [line for line in lines if line.base != line.adapter]
    caption = f"No row is worse by any measure; {len(changed):,} of {total} have another answer."
    return _select(_complaints, "What changed", caption, changed)


def _harms(line: Line) -> dict[str, float]:
    base, adapter = (line.scores_of(side) for side in SIDES)
    harms = {name: harm(adapter[name] - base[name], name) for name in adapter if name in base}
    return {name: size for name, size in harms.items() if size > 0}


def _grade(name: str, line: Line, side: str) -> Tags:
    scores = line.scores_of(side)
    tags: Tags = []
    if (value := scores.get(name)) in (0, 1):
        tags.append(("good", "right") if value else ("bad", "wrong"))
    elif value is not None:
        tags.append(("plain", score(value, name)))
    if scores.get("cut_off"):
        tags.append(("warn", "cut off"))
    return tags


def _complaints(line: Line, side: str) -> Tags:
    names = _harms(line) if side == "adapter" else ()
    return [("bad", name if metric(name).lower_is_better else f"lower {name}") for name in names]


def _select(tagger: Tagger, title: str, caption: str, lines: list[Line]) -> Selection:
    if len(lines) > MOST_SAMPLES:
        caption += f" The first {MOST_SAMPLES} are shown; the run folder has all."
    return Selection(title, caption, [_sample(line, tagger) for line in lines[:MOST_SAMPLES]])


def _sample(line: Line, tagger: Tagger) -> Sample:
    last = line.prompt[-MOST_TURNS:]
    turns = [(turn.role, _text(turn.content or turn.tool_calls or "")) for turn in last]
    if earlier := len(line.prompt) - len(turns):
        turns.insert(0, ("", f"[{counted(earlier, 'earlier turn')} left out]"))
    expected = line.reference if line.gold is None else line.gold
    if others := len(line.references[MOST_REFERENCES:]):
        expected = "\n\n".join([*line.references[:MOST_REFERENCES], f"[and {others:,} more]"])
    elif line.references:
        expected = "\n\n".join(line.references)
    return Sample(
        source=line.source.rpartition("/")[2],
        turns=turns,
        expected=None if expected is None else _text(expected),
        answers={side: _text(getattr(line, side)) for side in SIDES},
        tags={side: tagger(line, side) for side in SIDES},
    )


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return clipped(text, MOST_CHARACTERS)
