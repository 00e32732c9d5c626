"""`raysft train`: checks everything that can be checked without a worker, then makes an attempt."""

from dataclasses import replace
from typing import Any

from orchestrator.blind.display import show_blind_test
from orchestrator.blind.exam import Exam, TrainingAnswers
from orchestrator.config.schema import Config
from orchestrator.data.preparation import prepare_data
from orchestrator.model import open_model
from orchestrator.planning.checks import (
    check_layout,
    has_local_gpus,
    missing_software,
    refuse_missing,
)
from orchestrator.planning.layout import Layout
from orchestrator.planning.proposals import LAYOUT_KEYS, best_runnable, flow_style, with_layout
from orchestrator.planning.shape import ModelShape, shape_of
from orchestrator.pool.pool import Pool
from orchestrator.run.attempt import Attempt
from orchestrator.run.folder import RunFolder
from orchestrator.run.identity import changed_contents, changed_keys, refuse_changes
from orchestrator.run.jobs import check_model, lora_spec, train_job
from orchestrator.run.record import new_record
from orchestrator.terminal import Terminal

CARRIED_OVER = ("attempts", "warnings", "hardware", "plan", "setup", "performance")


def train_run(config: Config, terminal: Terminal, until_step: int | None = None) -> dict[str, Any]:
    folder = RunFolder(config.output / config.name)
    refuse_missing(missing_software(config))
    previous = _begun_run(folder, config)
    same_source = previous and previous["model"]["path"] == config.model.path
    model = open_model(
        config, terminal, previous["model"]["revision"] if previous and same_source else None
    )
    lora = lora_spec(config, model, terminal)
    shape = shape_of(model.skeleton, lora)
    if config.parallel.engine == "auto" and previous:
        config = with_layout(
            config, {key: previous["config"]["parallel"][key] for key in LAYOUT_KEYS}
        )
    layout, missing = check_layout(config, model, shape, terminal, on_gpu=has_local_gpus(config))
    refuse_missing(missing)
    data = prepare_data(config, model, terminal)
    check_model(config, model, data)

    with Pool(config, model, folder.staging, terminal) as pool:
        if config.parallel.engine == "auto":
            config = _choose_layout(config, shape, data.longest, pool, terminal)
            layout, _ = check_layout(config, model, shape, terminal)
        job = train_job(config, model, data, lora, layout, folder, terminal)
        answers = TrainingAnswers.of(data.train)
        exam = Exam(config, model, data.test, answers, terminal) if data.test else None
        record = new_record(config, model, data, job)
        with folder.locked():
            # Read again: another driver may have worked here in the meantime.
            if (previous := _begun_run(folder, config)) is None:
                folder.forget_start()
            else:
                refuse_changes(changed_contents(previous, record), folder.path)
                if previous["status"] == "finished":
                    _show_finished(previous, record, folder, terminal)
                    return previous
                record |= {key: previous[key] for key in CARRIED_OVER}
            Attempt(config, model, shape, layout, data, job, exam, folder, record, terminal).run(
                pool, until_step
            )
        if record["status"] == "finished":
            _show_result(record, folder, terminal)
    return record


def _choose_layout(
    config: Config, shape: ModelShape, length: int, pool: Pool, terminal: Terminal
) -> Config:
    hardware = pool.survey()
    if hardware is None or hardware.memory_gib is None:  # Then only a worker can tell.
        pool.start(Layout(1))
        seen = pool.hardware
        hardware = (
            replace(hardware, memory_gib=seen.memory_gib, on_gpu=seen.on_gpu) if hardware else seen
        )
    config = best_runnable(config, shape, hardware, length)
    terminal.say(f"Chose parallel: {flow_style(config)}")
    return config


def _begun_run(folder: RunFolder, config: Config) -> dict[str, Any] | None:
    """The record of a run that has taken a step. Before that, there is nothing to protect."""
    record = folder.read_record()
    if record is None:
        return None
    steps = [
        *folder.checkpoint_steps(),
        record["last_step"],
        *(line["step"] for line in folder.read_metrics()),
    ]
    if not any(steps):
        return None
    refuse_changes(changed_keys(record["config"], config.recorded()), folder.path)
    return record


def _show_finished(
    previous: dict[str, Any], wanted: dict[str, Any], folder: RunFolder, terminal: Terminal
) -> None:
    terminal.say(f"{folder.path} has already finished. To train again, choose another name.")
    changes = changed_keys(previous["config"], wanted["config"], among=("blind_test",))
    tests = [record["data"].get("test", {}).get("input_sha256") for record in (previous, wanted)]
    if changes or tests[0] != tests[1]:
        terminal.warn(
            f"The blind test was not repeated for the changed {'; '.join(changes) or 'data.test'}. "
            "`raysft eval` does that."
        )
    _show_result(previous, folder, terminal)


def _show_result(record: dict[str, Any], folder: RunFolder, terminal: Terminal) -> None:
    if record["blind_test"]:
        show_blind_test(record["blind_test"], terminal)
    else:
        terminal.say(
            "No blind test: a lower loss is not proof. Give data.test, or use `raysft eval`."
        )
    best, result = record["best"], folder.result(full=record["config"]["lora"] is None)
    terminal.say(
        f"Best step {best['step']}, validation loss {best['val_loss']:.4f}: {result}", "bold"
    )
