"""Makes the sweep's folder the best trial's run folder, and gives that trial alone the blind test."""

from typing import Any

import yaml

from orchestrator import events
from orchestrator.config.environment import REDACTED
from orchestrator.config.keys import assign, lookup
from orchestrator.config.loading import load
from orchestrator.config.schema import INHERITED_KEYS, Config
from orchestrator.config.yaml_text import Dumper
from orchestrator.errors import InputError, RunFailed
from orchestrator.files.atomic import (
    copy_folder,
    link_or_copy,
    publish_folder,
    write_atomically,
)
from orchestrator.runs.delivery import is_as_delivered, restore_result
from orchestrator.runs.record import Record
from orchestrator.runs.recorded_config import RecordedConfig
from orchestrator.runs.scores import Scores
from orchestrator.runs.sweep import Trial
from orchestrator.runs.tokens import SPLITS, store_tokens
from orchestrator.training.attempt import new_attempt
from orchestrator.training.inputs import Inputs
from orchestrator.training.retries import Retries
from orchestrator.tuning.groups import WorkerGroups
from orchestrator.tuning.sweep_state import SweepState

BEST_CONFIG = "best.yaml"
TOO_LATE = "No trial reached a better validation than the base's in time. Raise sweep.minutes."


class NothingLearnt(RunFailed):
    """The same command would end the same way."""


def choose_winner(state: SweepState) -> Trial:
    if (best := state.best) is None:
        if broken := next((trial for trial in state.trials if trial.error), None):
            raise RunFailed(f"No trial succeeded. Trial {broken.number}: {broken.error}")
        raise RunFailed(TOO_LATE)
    statuses = [trial.status for trial in state.trials]
    if not best.best_step and "out_of_time" in statuses:
        raise RunFailed(TOO_LATE)
    if late := statuses.count("out_of_time"):
        events.warn(f"sweep.minutes cut {late} trials short. With more, the same command goes on.")
    if failed := statuses.count("failed"):
        events.warn(f"{failed} of {len(statuses)} trials failed; sweep.json gives each cause.")
    refuse_untrained(best)
    state.hints = state.space.hints(best.params)
    state.write()
    return best


def refuse_untrained(best: Trial) -> None:
    if best.best_step == 0:
        raise NothingLearnt(
            "No trial lowered the validation loss, so there is no winner. Under another name, try "
            "other values of train.lr, or more train.steps."
        )


def deliver_winner(trial: Trial, inputs: Inputs, state: SweepState, groups: WorkerGroups) -> Record:
    """Gives the winner's record."""
    home, record = state.folder, _copy_run(trial, inputs, state)
    config = load(inputs.config, {"output": state.config.output, "name": state.config.name})
    write_atomically(home.path / BEST_CONFIG, _as_yaml(config, trial, inputs.model.spec.revision))
    attempt = new_attempt(inputs, home)
    record.become_winner(RecordedConfig.of(config), attempt.record.data)
    home.write_record(record)
    if (evaluator := attempt.evaluator) and record.blind_test is None:

        def blind_test() -> Scores:
            result = home.result(full=record.full)
            with groups.borrow(inputs) as pool:
                return evaluator.evaluate(pool, result, home, home.path)

        try:
            scores = Retries(config.parallel.retries).run(
                blind_test,
                lambda error, _: events.say(f"{error} The blind test will be tried again."),
            )
        except Exception as error:
            record.fail("blind_test", str(error))
            home.write_record(record)
            raise
        record.note_blind_test(scores)
    record.finish()
    home.write_record(record)
    return record


def _copy_run(trial: Trial, inputs: Inputs, state: SweepState) -> Record:
    """The trial's result, tokenizer, tokens and curve. Gives its record."""
    home, source = state.folder, state.folder_of(trial)
    full = inputs.config.lora is None
    result, record = home.result(full=full), source.read_record()
    if record is None:
        raise InputError(
            f"{source.record_file}, the best trial's, is gone. Put it back from a backup."
        )
    if not restore_result(source, record, inputs.model.save_tokenizer).as_trained:
        raise InputError(
            f"{source.result(full=full)}, the best trial's, is not as training left it. Move it "
            "away if you edited it; if it is damaged, put it back from a backup."
        )
    if (former := home.read_record()) and former.checksums is None:
        restore_result(home, former)  # The first release recorded none, and this works them out.
    if result.exists() and not is_as_delivered(home, former or record):
        events.warn(f"{result} is not as the sweep left it. It is now {home.set_aside(result)}.")
    for folder in (source.result(full=full), source.tokenizer):
        copy_folder(folder, home.staging / folder.name)
        publish_folder(home.staging / folder.name, home.path / folder.name, home.staging)
    store_tokens(inputs.data, source, record)
    for name in SPLITS:
        link_or_copy(source.tokens(name), home.tokens(name))
    inputs.lineage.store(home, record)
    write_atomically(home.metrics_file, source.metrics_file.read_text())
    return record


def _as_yaml(config: Config, trial: Trial, commit: str | None) -> str:
    whole = config.recorded()
    tree: dict[str, Any] = config.model_dump(mode="json", exclude_defaults=True) | {
        "name": f"{config.name[:190]}-best"
    }
    for key in (
        *trial.params,
        "output",
        "train.lr",
        *(INHERITED_KEYS if config.model.adapter else ()),
    ):
        assign(tree, key, lookup(whole, key))
    if commit:
        assign(tree, "model.revision", commit)
    secrets = [name for name, value in whole["env"].items() if value == REDACTED]
    for name in secrets:
        del tree["env"][name]
    lines = [
        f"# Trial {trial.number}, the best of its sweep. `raysft train` on this file trains it again."
    ]
    lines += [f"# env.{name} may be a secret, and was left out." for name in secrets]
    return "\n".join([*lines, yaml.dump(tree, Dumper=Dumper, sort_keys=False, allow_unicode=True)])
