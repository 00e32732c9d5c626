"""Rows that hold a better answer and a worse one."""

from typing import Any

from orchestrator.data.schemas.feedback import FEEDBACK_NAMES, truth_of
from orchestrator.data.values import is_blank
from orchestrator.templates.conversation import BadRow
from orchestrator.templates.spans import shared_length

CHOSEN, REJECTED = "chosen", "rejected"
BETTER_NAMES = (
    CHOSEN, "preferred_output", "chosen_response", "response_chosen", "chosen_messages",
    "preferred_response", "preferred", "response_j",
)  # fmt: skip
WORSE_NAMES = (
    REJECTED, "non_preferred_output", "rejected_response", "response_rejected",
    "rejected_messages", "dispreferred_response", "dispreferred", "non_preferred", "response_k",
)  # fmt: skip
PAIR_NAMES = frozenset((*BETTER_NAMES, *WORSE_NAMES))


def pair_in(fields: dict[str, Any]) -> tuple[str | None, str | None]:
    """The names of the better and of the worse answer."""
    if PAIR_NAMES.isdisjoint(fields):
        return None, None

    def first(names: tuple[str, ...]) -> str | None:
        filled = [name for name in names if not is_blank(fields.get(name))]
        # A lone `rejected: true` is feedback on the row's answer.
        return next((n for n in filled if both or not _is_feedback(n, fields[n])), None)

    both = not (fields.keys().isdisjoint(BETTER_NAMES) or fields.keys().isdisjoint(WORSE_NAMES))
    better, worse = first(BETTER_NAMES), first(WORSE_NAMES)
    return (better if worse or better == CHOSEN else None), worse


def _is_feedback(name: str, value: Any) -> bool:
    return name in FEEDBACK_NAMES and truth_of(value) is not None


def refusal_of_pair(better: str | None, worse: str | None) -> BadRow:
    return BadRow(
        f'"{worse or better}" marks preference data; set train.objective=dpo to learn from the '
        f"pairs, or data.columns.response={better or CHOSEN} to train on the better answers"
    )


def split_at_fork(better: str, worse: str) -> tuple[str, str] | None:
    """TRL's implicit prompt is the words that both texts begin with."""
    shared = better[: shared_length(better, worse)]
    prompt = shared[: max(shared.rfind(" "), shared.rfind("\n"), 0)].rstrip()
    return (prompt, better[len(prompt) :]) if prompt and better != worse else None
