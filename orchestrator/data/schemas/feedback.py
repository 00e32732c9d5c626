"""How files spell true and false, and how they say that an answer is a bad one."""

from contextlib import suppress
from typing import Any

from orchestrator.data.values import plain_name

TRUTHS = {"true": True, "false": False, "yes": True, "no": False}
BAD_WORDS = frozenset({
    "bad", "wrong", "incorrect", "rejected", "undesirable", "dislike", "disliked", "thumbs_down",
    "thumb_down", "downvote", "discarded", "👎",
})  # fmt: skip
# False, 0 or -1 marks the answer as bad.
GOOD_IF_POSITIVE = frozenset({
    "label", "labels", "kto_tag", "kto_label", "desirable", "is_desirable", "thumbs_up", "good",
    "is_good", "is_correct", "chosen", "is_chosen", "is_preferred", "accepted", "is_accepted",
    "approved", "is_approved",
})  # fmt: skip
# On a row, a number in these may be the index of an option.
GOOD_IF_TRUE = GOOD_IF_POSITIVE | {"correct", "preferred"}
BAD_IF_TRUE = frozenset({
    "rejected", "is_rejected", "bad", "is_bad", "undesirable", "thumbs_down", "is_wrong",
})  # fmt: skip
VOTES = frozenset({"feedback", "user_feedback", "rating", "thumbs", "vote"})
WORDED = VOTES | {"label", "kto_tag", "verdict", "quality", "preference", "status", "review_status"}
FEEDBACK_NAMES = GOOD_IF_TRUE | BAD_IF_TRUE | WORDED
ENDING_NAMES = ("finish_reason", "stop_reason", "done_reason")
UNLESS_IGNORED = "if it means something else, name it in data.ignore_fields"


def truth_of(value: Any) -> bool | None:
    """True or false, however a file spells it; None for all else."""
    if isinstance(value, list | dict):
        return None
    word = str(value)[:40].strip().lower()
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(word))
    return TRUTHS.get(word)


def is_spelled_truth(value: Any) -> bool:
    return isinstance(value, bool | str) and str(value).strip().lower() in TRUTHS


def word_of(value: Any) -> str:
    return "" if isinstance(value, list | dict) else plain_name(str(value)[:40])


def is_minus_one(value: Any) -> bool:
    return str(value).strip() in ("-1", "-1.0")


def condemns(name: str, value: Any) -> bool:
    if name in WORDED and word_of(value) in BAD_WORDS:
        return True
    if name in VOTES and (word_of(value) in ("down", "negative") or is_minus_one(value)):
        return True
    if name in BAD_IF_TRUE:
        return truth_of(value) is True
    if name in GOOD_IF_POSITIVE:
        return truth_of(value) is False or is_minus_one(value)
    return name in GOOD_IF_TRUE | VOTES and is_spelled_truth(value) and not truth_of(value)


def says_cut_short(name: str, value: Any) -> bool:
    return name in ENDING_NAMES and word_of(value) in ("length", "max_tokens", "content_filter")
