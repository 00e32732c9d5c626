"""`raysft train --rehearse`: the user's own config, data and template, on a shrunken model."""

import tempfile
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.errors import InputError, RunFailed
from orchestrator.planning.parallel_keys import flow_style, with_layout
from orchestrator.pool.pool import Pool
from orchestrator.pool.protocol import NewPool
from orchestrator.runs.events import SetupWarned
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.record import Record
from orchestrator.tracking import check_tracking
from orchestrator.training.inputs import Checker, Inputs
from orchestrator.training.shrinking import small_layout
from orchestrator.training.small_config import PAUSE_AT, STEPS, small_config
from orchestrator.workflows.train import sharing_ray, train_run


def rehearse(config: Config, new_pool: NewPool = Pool) -> dict[str, Any]:
    """Needs no weights, and writes nothing into `output`. Gives what it proved, and what not."""
    unproved = ["memory, speed and what the model learns: its weights were small and random"]
    if config.parallel.engine == "auto":
        config = with_layout(config, {"engine": "ddp", "workers": config.parallel.workers})
        unproved.append("the layout that `parallel: auto` will choose on the cluster")
    with (
        events.gathering_warnings() as warnings,
        tempfile.TemporaryDirectory(prefix="raysft-rehearsal-") as scratch,
    ):
        check_tracking(config)
        inputs = Checker(rehearsing=True).check(config, None, RunFolder(Path(scratch)))
        evaluator = inputs.new_evaluator()
        unseen = evaluator.unseen_rows if evaluator else []
        parallel, lost = small_layout(config, inputs.layout)
        small = small_config(inputs, parallel, unseen, Path(scratch))
        with sharing_ray(new_pool, local=True):
            events.say(f"Training to step {PAUSE_AT} ...")
            _train_quietly(small, new_pool, PAUSE_AT)
            events.say("Resuming in new workers, then answering ...")
            record = _train_quietly(small, new_pool, None)

    proved = _proved(inputs, small, record, scored=bool(unseen))
    unproved += [
        "GPU kernels, half precision, NCCL, and placement on the cluster",
        "the real weight files",
        *["a blind test whose layers are spread over several workers"] * (inputs.layout.world > 1),
        *lost,
    ]
    for heading, lines in (("Proved:", proved), ("Not proved:", unproved)):
        events.say(heading, "strong")
        for line in lines:
            events.say(f"  - {line}")
    return {"proved": proved, "not_proved": unproved, "warnings": list(warnings)}


def _train_quietly(config: Config, new_pool: NewPool, until_step: int | None) -> Record:
    """Scores of a random model mean nothing. Only what holds for the real one is passed on."""
    verbose = events.verbose.get()
    heard: list[object] = []
    try:
        with nullcontext() if verbose else events.muted(), events.listening(heard.append):
            record = train_run(
                config, new_pool, until_step=until_step, must_learn=False, report=None
            )
    except (RunFailed, InputError) as error:
        log = RunFolder(Path(config.output, config.name)).error_log
        details = " --verbose shows more."
        if verbose and log.exists():
            details = f"\n{log.read_text(encoding='utf-8')}"
        raise type(error)(f"The rehearsal failed: {str(error).splitlines()[0]}{details}") from error
    for event in heard:
        if isinstance(event, SetupWarned):
            events.emit(event)
    return record


def _proved(inputs: Inputs, small: Config, record: Record, *, scored: bool) -> list[str]:
    config = inputs.config
    method = "all weights" if config.lora is None else "QLoRA" if config.model.quantize else "LoRA"
    rows = sum(split.counts.rows for split in inputs.data.splits)
    resumed = record.attempts[-1].from_step
    return [
        f"the config, and its layout of {inputs.layout.world} against the full model's shapes",
        f"all {rows:,} rows, through the chat template",
        f"loading a {inputs.shape.kind}, and training {method} on it with {flow_style(small)}",
        f"{STEPS} steps, the longest row among them; validation; saving; resuming at step {resumed}",
        f"generation by base and {'model' if config.lora is None else 'adapter'}"
        + ", and the scoring" * scored,
    ]
