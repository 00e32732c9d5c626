"""Flags that keep a turn, or a part of one, out of the loss; and keys that may be such flags."""

import re
from contextlib import suppress
from typing import Any

from orchestrator.data.schemas.feedback import (
    BAD_IF_TRUE,
    BAD_WORDS,
    GOOD_IF_TRUE,
    UNLESS_IGNORED,
    condemns,
    is_spelled_truth,
    says_cut_short,
    truth_of,
    word_of,
)
from orchestrator.data.values import by_plain_name, is_blank, quoted, unpacked
from orchestrator.templates.conversation import BadRow, Span
from orchestrator.templates.spans import gaps

# True, or 1, trains.
TRAIN_KEYS = frozenset({
    "weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "train_mask",
    "train", "training", "trainable", "train_on", "is_trainable", "should_train", "do_train",
    "compute_loss", "calculate_loss", "has_loss", "with_loss", "output_with_loss", "learn",
})  # fmt: skip
# True does not.
MASK_KEYS = frozenset({
    "mask", "masked", "is_masked", "no_loss", "skip_loss", "ignore_loss", "no_train",
    "do_not_train", "skip_training",
})  # fmt: skip
FLAG_KEYS = TRAIN_KEYS | MASK_KEYS
DETAIL_KEYS = ("train_detail", "training_detail", "train_details", "training_details")
NULLS = ("", "nan", "none", "null")
LOSS_WORDS = frozenset({
    "train", "training", "trainable", "trained", "loss", "mask", "masks", "masked", "weight",
    "weights", "supervise", "supervised",
})  # fmt: skip
FILTER_WORDS = frozenset({"skip", "ignore", "ignored", "exclude", "excluded", "include", "keep"})
# A 0 or a 1 under such a name is no count.
SWITCH_NAME = re.compile(r"loss|mask|grad\b|target|predict|^(is|use|no)(_|$)")
# What API logs and public sets say of a turn in true or false, with no bearing on the loss.
HARMLESS = frozenset({
    "eot", "ipython", "prefix", "partial", "end_turn", "done", "stream", "streamed", "cached",
    "edited", "redacted", "toxic", "example", "synthetic", "pinned", "final", "is_final",
    "is_user", "is_human", "is_system", "is_name", "strict",
})  # fmt: skip
WEIGHT_ADVICE = 'write "weight": 0 on what should not be trained'


def flag_of(name: str, value: Any) -> bool | None:
    """Whether it asks for training; None if it is empty."""
    if is_blank(value) or (isinstance(value, str) and value.strip().lower() in NULLS):
        return None
    if (truth := truth_of(value)) is None:
        raise BadRow(
            f"{quoted(name)} can be 0 or 1, not {str(value)[:40]}: a token is trained or it is not; "
            + UNLESS_IGNORED
        )
    if name == "mask" and not is_spelled_truth(value):
        raise BadRow(f'"mask": {value} trains in some tools and hides in others; {WEIGHT_ADVICE}')
    return truth != (name in MASK_KEYS)


def take_flag(fields: dict[str, Any], *, of_answer: bool = True) -> bool | None:
    """Removes the flags of a turn or a part. One that says not to train outweighs the others."""
    given = {name: fields.pop(name) for name in list(fields) if name in FLAG_KEYS}
    if of_answer and truth_of(fields.get("label")) is not None:
        given["label"] = fields.pop("label")
    flags, problem = {}, None
    for name, value in given.items():
        try:
            flags[name] = flag_of(name, value)
        except BadRow as found:
            problem = found
    if False in flags.values():
        return False
    if problem:
        raise problem
    asking = next((name for name, flag in flags.items() if flag), None)
    if asking and not of_answer:
        raise not_an_answer(asking)
    return True if asking else None


def not_an_answer(name: str) -> BadRow:
    return BadRow(
        f"{quoted(name)} asks to train a turn that is not the assistant's, and raysft trains "
        "answers alone; take the flag off that turn, or name it in data.ignore_fields"
    )


def unclear_flag(what: str) -> BadRow:
    return BadRow(
        f"{what} may say what is trained; remove it and {WEIGHT_ADVICE}, or {UNLESS_IGNORED}"
    )


def spans_left_out(details: Any, length: int) -> list[Span]:
    """Axolotl's offsets include their end, and it trains only what a detail asks for."""
    details = unpacked(details, '"train_detail"')
    chosen: dict[bool, list[Span]] = {True: [], False: []}
    for raw in details if isinstance(details, list) else [details]:
        detail = by_plain_name(raw) if isinstance(raw, dict) else {}
        flag = take_flag(detail)
        try:
            begin, end = (int(float(detail.pop(name))) for name in ("begin_offset", "end_offset"))
        except (KeyError, TypeError, ValueError, OverflowError):
            flag = None
        if flag is None or detail:
            raise BadRow('each "train_detail" holds "begin_offset", "end_offset" and "train" alone')
        if not 0 <= begin <= end or begin >= length:
            raise BadRow(f'"train_detail" has offsets {begin} to {end}, in {length} characters')
        chosen[flag].append((begin, min(end + 1, length)))
    return chosen[False] + gaps(chosen[True], length)


def unused_keys(fields: dict[str, Any], *, of_answer: bool) -> set[str]:
    """The keys that nothing read. In an answer, one that may say "do not train this" is refused."""
    names = {name for name, value in fields.items() if not is_blank(value)}
    for name in sorted(names - HARMLESS) if of_answer else ():
        value = fields[name]
        if says_cut_short(name, value) or (name, value) == ("status", "incomplete"):
            raise BadRow(f"{quoted(name)} says that the answer was cut short; {WEIGHT_ADVICE}")
        if _may_be_flag(name, value) or flag_within(value):
            raise unclear_flag(f"has the unknown key {quoted(name)}, which")
    return {name[:40] for name in names}


def _may_be_flag(name: str, value: Any) -> bool:
    words, truth = set(name.split("_")), truth_of(value)
    if truth is not None and name in GOOD_IF_TRUE | BAD_IF_TRUE:
        return truth == (name in BAD_IF_TRUE)
    return bool(
        words & LOSS_WORDS
        or is_spelled_truth(value)
        or word_of(value) in BAD_WORDS
        or condemns(name, value)
        or (name == "label" and str(value) in ("-100", "negative"))
        or (truth is not None and (words & FILTER_WORDS or SWITCH_NAME.search(name)))
    )


def flag_within(value: Any) -> str | None:
    """The key that says not to train, in an object such as "metadata". A 0 there may be a class."""
    with suppress(BadRow):
        inner = unpacked(value, "") if isinstance(value, str) and value[:1] == "{" else value
        for name, flag in by_plain_name(inner).items() if isinstance(inner, dict) else ():
            if name in FLAG_KEYS and truth_of(flag) == (name in MASK_KEYS):
                return name
            if condemns(name, flag) and (is_spelled_truth(flag) or "label" not in name):
                return name
    return None
