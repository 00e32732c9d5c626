"""`raysft chat`: loads a run's result, with the system prompt that it was trained with."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator import events
from orchestrator.chat.prompts import trained_system_prompt
from orchestrator.runs.result import open_result
from trainers.job import Sampling

if TYPE_CHECKING:
    from orchestrator.chat.session import Session

CHANGEABLE = ("model.path", "model.dtype", "parallel.device")
LONGEST_SHOWN = 200


def start_chat(
    path: Path,
    overrides: Sequence[str],
    with_base: bool,
    system: str | None,
    max_new_tokens: int,
    *,
    interactive: bool,
    sampling: Sampling | None = None,
) -> "Session":
    result = open_result(path, overrides, "chat", CHANGEABLE)
    result.warn_if_unfinished()
    if interactive:
        events.say(f"Loading {result.weights} ...", "faint")
    from orchestrator.chat.session import Session

    session = Session(
        result, with_base=with_base, max_new_tokens=max_new_tokens, sampling=sampling or Sampling()
    )
    if system is None and (system := trained_system_prompt(result, session.model)):
        shown = system[:LONGEST_SHOWN] + " ..." * (len(system) > LONGEST_SHOWN)
        events.say(f"System prompt, as in the run's data: {shown}", "faint")
    session.system = system
    return session
