"""What a row says of its own answer: that it is one of a pair, or that it is a bad one."""

import re
from typing import Any

from orchestrator.data.schemas.feedback import (
    ENDING_NAMES,
    UNLESS_IGNORED,
    VERDICT_NAMES,
    condemns,
    is_spelled_truth,
    says_cut_short,
    truth_of,
)
from orchestrator.data.schemas.flags import flag_within
from orchestrator.data.values import is_blank, quoted
from orchestrator.templates.conversation import BadRow
from orchestrator.templates.spans import shared_length

CHOSEN = "chosen"
BETTER_NAMES = (
    CHOSEN, "preferred_output", "chosen_response", "response_chosen", "chosen_messages",
    "preferred_response", "preferred", "response_j",
)  # fmt: skip
WORSE_NAMES = (
    "rejected", "non_preferred_output", "rejected_response", "response_rejected",
    "rejected_messages", "dispreferred_response", "dispreferred", "non_preferred", "response_k",
)  # fmt: skip
PAIR_NAMES = frozenset((*BETTER_NAMES, *WORSE_NAMES))
NOTE_NAMES = ("metadata", "meta", "extra", "extra_info", "annotation", "annotations", "feedback")
JUDGING_NAMES = VERDICT_NAMES.union(NOTE_NAMES, ENDING_NAMES)
CLASS_COLUMN = re.compile("label|class|categor|intent|sentiment|topic")
SENTIMENTS = ("negative", "neutral", "positive")


def pair_in(fields: dict[str, Any]) -> tuple[str | None, str | None]:
    """The names of the better and of the worse answer."""
    if PAIR_NAMES.isdisjoint(fields):
        return None, None

    def first(names: tuple[str, ...]) -> str | None:
        filled = [name for name in names if not is_blank(fields.get(name))]
        # A lone `rejected: true` is a verdict on the row's answer.
        return next((n for n in filled if both or not _is_verdict(n, fields[n])), None)

    both = not (fields.keys().isdisjoint(BETTER_NAMES) or fields.keys().isdisjoint(WORSE_NAMES))
    better, worse = first(BETTER_NAMES), first(WORSE_NAMES)
    return (better if worse or better == CHOSEN else None), worse


def _is_verdict(name: str, value: Any) -> bool:
    return name in VERDICT_NAMES and truth_of(value) is not None


def refusal_of_pair(better: str | None, worse: str | None) -> BadRow:
    return BadRow(
        f'"{worse or better}" marks preference data, and raysft does supervised training; '
        f"set data.columns.response={better or CHOSEN} to train on the better answers"
    )


def split_at_fork(better: str, worse: str) -> tuple[str, str] | None:
    """TRL's implicit prompt is the words that both texts begin with."""
    shared = better[: shared_length(better, worse)]
    prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip()
    return (prompt, better[len(prompt) :]) if prompt and better != worse else None


def refuse_bad_answer(fields: dict[str, Any], parts: dict[str, str], answer: str) -> None:
    for name in sorted(JUDGING_NAMES.intersection(fields).difference(parts.values())):
        value = fields[name]
        if says_cut_short(name, value):
            cause = "says that the answer was cut short"
        elif name in NOTE_NAMES and (inner := flag_within(value)):
            cause = f"holds {quoted(inner)}, which marks a bad answer"
        elif condemns(name, value) and not _is_class(name, value, parts, answer):
            cause = f"is {str(value)[:40]}, which marks a bad answer in preference data"
        else:
            continue
        raise BadRow(
            f"{quoted(name)} {cause}; set data.skip_bad_rows=true to train on the good ones alone, "
            f"or {UNLESS_IGNORED}"
        )


def _is_class(name: str, label: Any, parts: dict[str, str], answer: str) -> bool:
    """A classification set may have its class both in a field of its own and as the answer."""
    said = answer.strip().lower()
    if said == str(label).lower():
        return True
    return name in ("label", "labels") and bool(
        parts.get("prompt") in ("text", "sentence")
        or CLASS_COLUMN.search(parts.get("response", ""))
        or (said in SENTIMENTS and not is_spelled_truth(label))
    )
