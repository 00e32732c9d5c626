"""Makes the sweep's folder the best trial's run folder, and gives that trial alone the blind test."""

from functools import partial
from typing import Any

import yaml

from orchestrator import events
from orchestrator.config.environment import REDACTED
from orchestrator.config.keys import assign, lookup
from orchestrator.config.loading import load
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.files.atomic import (
    copy_folder,
    link_or_copy,
    publish_folder,
    write_atomically,
)
from orchestrator.runs.delivery import is_as_delivered, restore_result
from orchestrator.runs.record import Record
from orchestrator.runs.recorded_config import RecordedConfig
from orchestrator.runs.sweep import Trial
from orchestrator.runs.tokens import SPLITS, store_tokens
from orchestrator.training.attempt import new_attempt
from orchestrator.training.inputs import Inputs
from orchestrator.training.retries import Retries
from orchestrator.tuning.slots import Slots
from orchestrator.tuning.sweep_state import Ledger

BEST_CONFIG = "best.yaml"


def crown(trial: Trial, inputs: Inputs, ledger: Ledger, slots: Slots) -> Record:
    """Gives the winner's record."""
    home, source = ledger.folder, ledger.folder_of(trial)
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
    if result.exists() and not is_as_delivered(home, home.read_record() or record):
        events.warn(f"{result} is not as the sweep left it. It is now {home.set_aside(result)}.")
    for folder in (source.result(full=full), source.tokenizer):
        copy_folder(folder, home.staging / folder.name)
        publish_folder(home.staging / folder.name, home.path / folder.name, home.staging)
    store_tokens(inputs.data, source, record)
    for name in SPLITS:
        link_or_copy(source.tokens(name), home.tokens(name))
    write_atomically(home.metrics_file, source.metrics_file.read_text())
    config = load(inputs.config, {"output": ledger.config.output, "name": ledger.config.name})
    write_atomically(home.path / BEST_CONFIG, _as_yaml(config, trial, inputs.model.spec.revision))

    attempt = new_attempt(inputs, home)
    record.become_winner(RecordedConfig.of(config), attempt.record.data)
    home.write_record(record)
    if (evaluator := attempt.evaluator) and record.blind_test is None:
        test = partial(evaluator.evaluate, result=result, staging=home.staging, folder=home.path)
        try:
            record.blind_test = Retries(config.parallel.retries).run(
                partial(slots.run, inputs, test),
                lambda error, _: events.say(f"{error} The blind test will be tried again."),
            )
        except Exception as error:
            record.fail("blind_test", str(error))
            home.write_record(record)
            raise
    record.finish()
    home.write_record(record)
    return record


def _as_yaml(config: Config, trial: Trial, commit: str | None) -> str:
    whole = config.recorded()
    tree: dict[str, Any] = config.model_dump(mode="json", exclude_defaults=True) | {
        "name": f"{config.name[:190]}-best"
    }
    for key in (*trial.params, "output"):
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
    return "\n".join([*lines, yaml.safe_dump(tree, sort_keys=False, allow_unicode=True)])
