"""Chooses the micro-batch and recompute: the plan's, unless that has run out of memory."""

from collections.abc import Sequence
from dataclasses import asdict

from orchestrator import events
from orchestrator.errors import ChosenAgain
from orchestrator.planning.advice.fallback import Choice, Shortfall, next_choice, starting_choice
from orchestrator.planning.plan import Plan
from orchestrator.runs.endings import explain_error
from orchestrator.runs.parts import RecordedShortfall
from orchestrator.runs.record import Record
from trainers.events import OutOfMemory


def shortfalls_in(record: Record) -> list[Shortfall]:
    known = set(RecordedShortfall.model_fields)
    return [Shortfall(**entry.model_dump(include=known)) for entry in record.out_of_memory]


def choose_micro_batch(
    plan: Plan, record: Record, others: Sequence[Shortfall], *, announce: bool
) -> Choice:
    choice = starting_choice(plan, [*shortfalls_in(record), *others])
    if announce and choice != Choice.of(plan):
        events.warn(
            f"Taking {choice.describe(plan)}, as the plan's choice has run out of memory before. "
            "train.micro_batch and train.recompute set them."
        )
    chosen = choice.applied_to(plan)
    record.note_plan(chosen.summary(), chosen.peak_bytes)
    return choice


def choose_again(
    plan: Plan, failed: Choice, error: OutOfMemory, record: Record, others: Sequence[Shortfall]
) -> None:
    """Raises `ChosenAgain`, or returns if nothing that is ours to choose could help."""
    if error.doing == "loading the model":
        return
    record.note_shortfalls([RecordedShortfall(**asdict(Shortfall.met(failed, plan, error.doing)))])
    if next_choice(plan, shortfalls_in(record)):
        choice = starting_choice(plan, [*shortfalls_in(record), *others])
        raise ChosenAgain(
            f"Out of memory while {error.doing}, with {failed.describe(plan)}. "
            f"The run goes on with {choice.describe(plan)}.",
            explain_error(error)[1],
        ) from error
