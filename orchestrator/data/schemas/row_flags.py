"""What stands beside a row's turns and says what is trained: flags, and feedback on its answer."""

import re
from contextlib import suppress
from typing import Any

from orchestrator.data.schemas.feedback import (
    ENDING_NAMES,
    FEEDBACK_NAMES,
    UNLESS_IGNORED,
    condemns,
    is_spelled_truth,
    says_cut_short,
    truth_of,
)
from orchestrator.data.schemas.flags import (
    FILTER_WORDS,
    FLAG_KEYS,
    LOSS_WORDS,
    flag_of,
    flag_within,
    not_an_answer,
    unclear_flag,
)
from orchestrator.data.schemas.messages import Turn
from orchestrator.data.schemas.turn_fields import role_of
from orchestrator.data.values import is_blank, quoted, unpacked
from orchestrator.templates.conversation import BadRow

ROW_KEYS = FLAG_KEYS | {"sample_weight", "example_weight"}
# A table has columns of these names that hold something else.
COMMON_WORDS = ("weight", "loss", "train", "training", "mask", "learn")
LABELS = ("label", "labels")
TELLING_WORDS = LOSS_WORDS | FILTER_WORDS
# The other words of names such as `use_for_training`, `do_not_include` and `mask_history`.
NEGATIONS = frozenset({"no", "not", "skip", "ignore", "ignored", "exclude", "excluded", "mask"})
SOME_TURNS = frozenset({"last", "only", "turn", "turns", "history"})
FILLERS = frozenset({
    "is", "do", "should", "use", "for", "in", "on", "from", "this", "row", "example", "sample", "sft",
})  # fmt: skip
SWITCH_WORDS = TELLING_WORDS | NEGATIONS | SOME_TURNS | FILLERS
NOTE_NAMES = ("metadata", "meta", "extra", "extra_info", "annotation", "annotations", "feedback")
JUDGING_NAMES = FEEDBACK_NAMES.union(NOTE_NAMES, ENDING_NAMES)
CLASS_COLUMN = re.compile("label|class|categor|intent|sentiment|topic")
SENTIMENTS = ("negative", "neutral", "positive")
TurnFlags = list[tuple[Turn, bool | None]]


def apply_row_flags(
    fields: dict[str, Any], parts: dict[str, str], turns: list[Turn]
) -> dict[str, str]:
    """Marks the turns, and gives the fields that it used as further parts."""
    used = {}
    for name, value in fields.items():
        if name in parts.values() or name == "attention_mask" or is_blank(value):
            continue
        if name in ROW_KEYS or name in LABELS or not TELLING_WORDS.isdisjoint(name.split("_")):
            flags = _flags(name, _unpacked(value), turns, has_turns="messages" in parts)
            if flags:
                used[f"flags in {name}"] = name
            for turn, flag in flags:
                if flag and not turn.answers:
                    raise not_an_answer(name)
                if flag is not None and turn.flag is not False:
                    turn.flag = flag
    return used


def _unpacked(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(BadRow):
            return unpacked(value, "")
        return value.strip().strip("[]").split()  # As numpy prints an array.
    return value


def _flags(name: str, value: Any, turns: list[Turn], *, has_turns: bool) -> TurnFlags:
    answers = [turn for turn in turns if turn.answers]
    if isinstance(value, list):
        return _listed(name, value, turns, has_turns=has_turns)
    if name == "mask" and isinstance(value, str):  # NeMo names the roles that get no loss.
        roles = {role_of(role) for role in value.split(",")}
        if None not in roles:
            asks = [(turn, True) for turn in turns if turn.role == "user" and "user" not in roles]
            return [*asks, *((turn, False if "assistant" in roles else None) for turn in answers)]
    if name in COMMON_WORDS:
        is_answer = str(value).lower() in ("yes", "no") and not name.startswith("train")
        if (truth_of(value) is None or is_answer) and not (has_turns and name == "weight"):
            return []
    flag = flag_of(name, value) if name in ROW_KEYS else _spelled_out(name, value, len(answers))
    return [] if flag is None else [(turn, None if flag else False) for turn in answers]


def _spelled_out(name: str, value: Any, answers: int) -> bool | None:
    """Whether a name of the user's own making asks for training."""
    words, truth = name.split("_"), truth_of(value)
    if truth is None or not SWITCH_WORDS.issuperset(words):
        return None
    if SOME_TURNS.isdisjoint(words):
        return truth != sum(word in NEGATIONS for word in words) % 2
    if truth and answers > 1:
        raise unclear_flag(quoted(name))
    return None


def _listed(name: str, values: list[Any], turns: list[Turn], *, has_turns: bool) -> TurnFlags:
    given = [value for value in values if not is_blank(value)]
    answers = [turn for turn in turns if turn.answers]
    if name in LABELS:
        fits = len(values) in (len(answers), len(turns))
        if not given or not all(isinstance(value, bool) for value in given):
            # PaddleFormers flags answers so, and other sets list their classes.
            if has_turns and fits and {truth_of(value) for value in given} == {False, True}:
                raise unclear_flag(f"the list {quoted(name)}")
            return []
        if not has_turns and len(values) != len(answers):
            return []
    elif not given or not (has_turns or all(truth_of(value) is not None for value in given)):
        return []
    single = name.removesuffix("_flags").removesuffix("s") if name not in ROW_KEYS else name
    single = single.removeprefix("turn_").removeprefix("message_")
    if single not in ROW_KEYS and name not in LABELS:
        words = set(name.split("_"))
        if not (words & LOSS_WORDS or words <= SWITCH_WORDS):
            return []
        if not all(isinstance(value, int | float) or is_spelled_truth(value) for value in given):
            return []
        raise unclear_flag(f"the list {quoted(name)}")
    for flagged in (turns, answers):
        if len(flagged) == len(values):
            return [(turn, flag_of(single, v)) for turn, v in zip(flagged, values, strict=True)]
    raise BadRow(
        f"{quoted(name)} has {len(values)} flags for {len(turns)} turns, of which {len(answers)} "
        f"are answers; give one for each turn or for each answer, or {UNLESS_IGNORED}"
    )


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
    return name in LABELS and bool(
        parts.get("prompt") in ("text", "sentence")
        or CLASS_COLUMN.search(parts.get("response", ""))
        or (said in SENTIMENTS and not is_spelled_truth(label))
    )
