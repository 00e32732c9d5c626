"""What to tell the user about a run that ended badly."""

import traceback
from pathlib import Path

from orchestrator.data.tokens.splits import Split
from orchestrator.errors import InputError, RunFailed, first_line
from orchestrator.runs.record import Record
from trainers.events import Outcome
from trainers.storage.stores import StoreDown, StoreRefused

MOST_ROWS_NAMED = 16
GOES_ON = "The same command goes on from the last checkpoint."
NOTHING_LEARNT = (
    "No step lowered the validation loss, so the result is the unchanged model. Check train.lr."
)


def explain_nothing_learnt(record: Record) -> str:
    assert record.best is not None
    rate = record.config.train.lr
    return (
        f"No step of {record.last_step} lowered the validation loss below the starting "
        f"{record.best.val_loss:.4f}, so nothing was learnt: the best step is 0, the unchanged "
        f"model. With name=ANOTHER, try a lower train.lr than {rate:g} if the loss rose, or a higher "
        "one and more steps if it stood still; and check that the validation rows are of the same task."
    )


def explain_divergence(outcome: Outcome, train: Split) -> str:
    rows = [train.locate(row) for row in outcome.suspect_rows[:MOST_ROWS_NAMED]]
    what = "loss or its gradient" if rows else "validation loss"
    more = ", ..." if len(outcome.suspect_rows) > len(rows) else ""
    named = f" That step's rows: {', '.join(rows)}{more}." if rows else ""
    if outcome.step == 0:
        remedy = "The untrained model gives that: check its weights, and try another model.dtype."
    else:
        remedy = "Under another name, try a lower train.lr, a longer train.warmup, or another model.dtype."
    return f"The {what} is NaN or infinite at step {outcome.step}.{named} {remedy}"


def explain_what_is_left(record: Record, result: Path) -> list[str]:
    """Of a run that has failed."""
    step = record.best_step
    lines = [f"The best so far, step {step}, is in {result}."] if step else []
    if record.best and (step or not record.ending) and record.ending != "diverged":
        lines.append(GOES_ON)
    return lines


def explain_error(error: Exception) -> tuple[str, str | None]:
    """A message, and details for error.log."""
    if isinstance(error, RunFailed | InputError | StoreDown | StoreRefused):
        return str(error), getattr(error, "details", None)
    details = "".join(traceback.format_exception(error))
    return f"{type(error).__name__}: {first_line(error)}", details
