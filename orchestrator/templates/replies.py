"""Reads what a model wrote: its answer after any thinking, and the JSON in it."""

import json
from collections.abc import Iterator
from typing import Any

MOST_TRIES = 20
THINKING = ("<think>", "[THINK]", "<|channel>thought", "<|channel|>analysis")
BEFORE_THE_ANSWER = (
    "</think>",
    "[/THINK]",  # Mistral.
    "<channel|>",  # Gemma 4.
    "<|end|><|start|>assistant",  # gpt-oss, where a tool call may follow too.
    "<|channel|>final<|message|>",
)


def final_text(answer: str) -> str:
    for mark in BEFORE_THE_ANSWER:
        answer = answer.rpartition(mark)[2]
    answer = answer.strip()
    return "" if answer.startswith(THINKING) else answer


def is_thinking(answer: str) -> bool:
    """Whether it ends within its reasoning."""
    return answer.lstrip().startswith(THINKING) and not any(m in answer for m in BEFORE_THE_ANSWER)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_DECODER = json.JSONDecoder(parse_constant=_refuse_constant)


def json_object_of(answer: str) -> dict[str, Any] | None:
    """The answer as a JSON object, if it is that and nothing else."""
    text = final_text(answer)
    try:
        return dict(_DECODER.decode(text)) if text.startswith("{") else None
    except (ValueError, RecursionError):
        return None


def is_json(answer: str) -> bool:
    """Whether the answer is one JSON object or array, and nothing else."""
    try:
        return isinstance(_DECODER.decode(final_text(answer)), dict | list)
    except (ValueError, RecursionError):
        return False


def first_json_object(answer: str) -> dict[str, Any] | None:
    """Also from a code fence or amid prose, so that a base model isn't failed for manners alone."""
    return next(json_objects(final_text(answer)), None)


def json_objects(text: str) -> Iterator[dict[str, Any]]:
    """The outermost ones, in order."""
    start, failures = 0, 0
    while failures < MOST_TRIES and (start := text.find("{", start)) >= 0:
        try:
            found, start = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            start, failures = start + 1, failures + 1
        else:
            yield found


def as_label(value: Any) -> str:
    """As JSON, so that true is not 1 and "1" is not 1; but 1.0 is."""
    text = json.dumps(value.strip() if isinstance(value, str) else value)
    exact = json.loads(text, parse_float=lambda n: int(f) if (f := float(n)).is_integer() else f)
    return json.dumps(exact, sort_keys=True, ensure_ascii=False)
