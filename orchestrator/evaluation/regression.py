"""Scores the regression set: general prompts, which seldom have one exact answer. Pure."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from orchestrator.evaluation.scoring import Marked, Question, Rubric, mark
from orchestrator.runs.scores import FAULTS, Gain
from orchestrator.templates.replies import final_text, first_json_object, is_thinking

# Chinese and Japanese put no spaces between words, so each of their characters counts as one.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{_UNSPACED}]|\d+(?:\.\d+)+|[^\W{_UNSPACED}]+")
LONGEST_SHORT_REFERENCE = 12


@dataclass(frozen=True)
class Reply:
    question: Question
    text: str
    cut_off: bool

    @property
    def undecided(self) -> bool:
        """Whether it was cut off while it could still have become the expected answer."""
        expected, given = final_text(self.question.reference or ""), final_text(self.text)
        on_course = bool(given) and expected.startswith(given.rstrip("\ufffd"))
        return self.cut_off and (is_thinking(self.text) or on_course)


def words(text: str) -> list[str]:
    return WORD.findall(final_text(text).casefold())


def mark_general(
    replies: Sequence[Reply], task_replies: Iterable[Reply], training_fields: Sequence[str]
) -> list[Marked]:
    """One model's replies to the general prompts; `task_replies` are its replies in the blind test."""
    prompts_answered_with: dict[str, set[str]] = defaultdict(set)
    for reply in (*replies, *task_replies):
        prompts_answered_with[final_text(reply.text)].add(repr(reply.question.prompt))
    return [
        _mark(reply, len(prompts_answered_with[final_text(reply.text)]) > 1, training_fields)
        for reply in replies
    ]


def _mark(reply: Reply, given_elsewhere: bool, training_fields: Sequence[str]) -> Marked:
    question, given = reply.question, words(reply.text)
    scores: dict[str, float] = {}
    if expected := words(question.reference or ""):
        if len(expected) <= LONGEST_SHORT_REFERENCE:
            scores["contains_reference"] = f" {' '.join(expected)} " in f" {' '.join(given)} "
        else:
            shared = Counter(expected) & Counter(given)
            scores["word_overlap"] = 2 * shared.total() / (len(expected) + len(given))
    fields = mark(question, reply.text, reply.cut_off, Rubric())
    scores |= {
        name: score
        for name, score in fields.scores.items()
        if name == "all_fields" or name.endswith(".accuracy")
    }
    if training_fields:
        unasked = set(training_fields) - question.expected_fields.keys()
        scores["training_format"] = _has_any_field(reply.text, unasked)
    empty = not final_text(reply.text)
    right = scores.get("contains_reference") or scores.get("all_fields")
    scores["stock_answer"] = given_elsewhere and not (empty or right)
    scores |= {"empty": empty, "cut_off": reply.cut_off}
    return replace(fields, scores={name: float(score) for name, score in scores.items()})


def _has_any_field(answer: str, fields: set[str]) -> bool:
    if fields & (first_json_object(answer) or {}).keys():
        return True
    # An object that was cut off, or is broken, has fallen into the format too.
    opening = re.match(r'\{\s*"([^"]*)"\s*:', final_text(answer))
    return opening is not None and opening[1] in fields


def made_worse(gains: Mapping[str, Gain]) -> list[str]:
    """The metrics whose whole interval lies on the bad side."""
    return [
        name for name, gain in gains.items() if (gain.low > 0 if name in FAULTS else gain.high < 0)
    ]
