"""Joins a new attempt to the run that its folder holds, if its inputs are still that run's."""

from contextlib import suppress

from orchestrator import events
from orchestrator.errors import InputError
from orchestrator.models.model import CHANGED_TOKENIZER
from orchestrator.runs.hiding import record_to_show
from orchestrator.runs.identity import Change, begun_run, changed_contents, refuse_changes
from orchestrator.runs.record import Record
from orchestrator.runs.result import is_own_export, own_template, same_tokenizer
from orchestrator.training.attempt import Attempt


def take_over(attempt: Attempt) -> Record | None:
    """The folder must be locked. If it holds a finished run, gives its record."""
    if (previous := begun_run(attempt.folder, attempt.inputs.config)) is None:
        attempt.folder.forget_start()
        return None
    refuse_changes(changed_inputs(attempt, previous), attempt.folder.path)
    schedule = attempt.record.schedule
    if previous.schedule.steps != schedule.steps and previous.ending == "early_stopped":
        events.say(f"It stopped early at step {previous.last_step:,}, as it would with more steps.")
    if previous.schedule.steps != schedule.steps and previous.ending != "early_stopped":
        events.say(
            f"Going on to step {schedule.steps:,}, with the run's own warm-up of "
            f"{schedule.warmup_steps:,} steps and a validation every {schedule.eval_every:,}."
        )
    elif previous.status == "finished":
        return previous
    # The new record lacks the values of `env`, by which a secret in an old message is known.
    attempt.record.carry_over(record_to_show(previous))
    return None


def changed_inputs(attempt: Attempt, previous: Record) -> list[Change]:
    """The model, template and data, against those of the run in the attempt's folder."""
    folder, model = attempt.folder, attempt.inputs.model
    if changes := changed_contents(previous, attempt.record, model):
        return changes
    # A record without `tensors` and `tokenizer` cannot tell these by itself.
    if is_own_export(model, folder, previous):
        return [Change("model.path", "it is this run's own merged model")]
    if previous.model.tokenizer is None and not model.spec.revision:
        with suppress(InputError):  # Then the run's own is lost, and is made again.
            own = own_template(folder, previous, attempt.inputs.config, model.spec.folder)
            if not same_tokenizer(own, model.template):
                return [Change("model.path", CHANGED_TOKENIZER)]
    return []
