"""`raysft train --rehearse`: the user's own config, data and template, on a shrunken model."""

import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator import events
from orchestrator.config.loading import load
from orchestrator.config.schema import Config
from orchestrator.data.preparation import prepare_data, reasons_not_to_train
from orchestrator.data.schemas.layout import AUTO, Layout
from orchestrator.data.tokens.splits import Split
from orchestrator.errors import InputError, RunFailed, first_line
from orchestrator.evaluation.evaluator import Evaluator
from orchestrator.models.model import open_model
from orchestrator.planning.adapter import lora_spec
from orchestrator.planning.checks import check_layout, refuse_missing
from orchestrator.planning.parallel_keys import flow_style, with_layout
from orchestrator.planning.shape import shape_of
from orchestrator.pool.cluster import connected
from orchestrator.runs.parts import TrainingAnswers
from orchestrator.runs.record import Record
from orchestrator.runs.tokens import SeenTokens
from orchestrator.tracking import check_tracking
from orchestrator.training.jobs import check_model
from orchestrator.training.shrinking import small_layout, write_small_model
from orchestrator.workflows.train import train_run
from trainers.batching.tokens import TokenFile

STEPS, PAUSE_AT, BATCH = 4, 2, 4
SAMPLE_ROWS = {"train": 8, "validation": 3, "test": 3}
# Generation is rehearsed on this where the user has no test row that training never saw.
STAND_IN = {"prompt": "This is a rehearsal. Say anything."}


def rehearse(config: Config) -> dict[str, Any]:
    """Needs no weights, and writes nothing into `output`. Gives what it proved, and what not."""
    with events.gathering_warnings() as warnings:
        return {**_rehearse(config), "warnings": warnings}


def _rehearse(config: Config) -> dict[str, Any]:
    unproved = ["memory, speed and what the model learns: its weights were small and random"]
    if config.parallel.engine == "auto":
        config = with_layout(config, {"engine": "ddp", "workers": config.parallel.workers})
        unproved.append("the layout that `parallel: auto` will choose on the cluster")
    check_tracking(config)
    model = open_model(config)
    data = prepare_data(config, model)
    check_model(config, model, data)
    if reasons := reasons_not_to_train(config, model, data):
        raise InputError("\n".join(reasons))
    shape = shape_of(model.skeleton, lora_spec(config, model))
    layout, missing = check_layout(config, model, shape)
    refuse_missing(missing)
    parallel, lost = small_layout(config, layout)
    unseen: list[int] = []
    if data.test:
        seen, answers = (
            SeenTokens(data.train.tokens, data.validation.tokens),
            TrainingAnswers.of(data.train),
        )
        unseen = Evaluator(config, model, data.test, answers, seen).unseen_rows

    with tempfile.TemporaryDirectory(prefix="raysft-rehearsal-") as name:
        scratch = Path(name)
        try:
            layers = write_small_model(
                model, scratch / "model", max(2, parallel["pp"] * (parallel["interleave"] or 1))
            )
        except Exception as error:  # Each architecture has rules of its own between its sizes.
            raise RunFailed(
                f"A small {shape.kind} could not be built, so it cannot be rehearsed: {first_line(error)}"
            ) from error
        samples = {
            f"data.{split.name}": _sample(split, _first_and_longest(split), scratch)
            for split in (data.train, data.validation)
        }
        if data.test and unseen:
            samples["data.test"] = _sample(
                data.test, _first_and_longest(data.test, unseen), scratch
            )
        else:
            samples["data.test"] = [_source(STAND_IN, scratch / "test.jsonl", AUTO)]
        small = load(
            config,
            {
                "output": scratch,
                "name": "rehearsal",
                "model.path": scratch / "model",
                "model.revision": None,
                "model.dtype": "float32",
                "model.check_end_of_turn": False,  # That was checked on the real one.
                **samples,
                "data.group_by": None,
                "tracking": {},
                "sweep": None,
                "parallel": parallel,
                "train.steps": STEPS,
                "train.global_batch": BATCH,
                "train.micro_batch": 1,
                "train.warmup": 0,
                "train.eval_every": PAUSE_AT,
                "train.patience": None,
                "blind_test.max_new_tokens": 4,
                # They were checked above, and so few training rows may lack their fields.
                "blind_test.fields": {},
                "blind_test.scorer": config.blind_test.scorer if unseen else None,
                "blind_test.workers": min(parallel["workers"], 2),
            },
        )
        events.say(
            f"Rehearsing on a random {shape.kind} of {layers} layers, with parallel: {flow_style(small)}",
            "strong",
        )
        record = _run_twice(small)

    method = "all weights" if config.lora is None else "QLoRA" if config.model.quantize else "LoRA"
    rows = sum(split.counts.rows for split in data.splits)
    resumed = record.attempts[-1].from_step
    proved = [
        f"the config, and its layout of {layout.world} against the full model's shapes",
        f"all {rows:,} rows, through the chat template",
        f"loading a {shape.kind}, and training {method} on it with {flow_style(small)}",
        f"{STEPS} steps, the longest row among them; validation; saving; resuming at step {resumed}",
        f"generation by base and {'model' if config.lora is None else 'adapter'}"
        + (", and the scoring" if unseen else ""),
    ]
    unproved += [
        "GPU kernels, half precision, NCCL, and placement on the cluster",
        "the real weight files",
        *["a blind test whose layers are spread over several workers"] * (layout.world > 1),
        *lost,
    ]
    for heading, lines in (("Proved:", proved), ("Not proved:", unproved)):
        events.say(heading, "strong")
        for line in lines:
            events.say(f"  - {line}")
    return {"proved": proved, "not_proved": unproved}


def _run_twice(config: Config) -> Record:
    """Scores of a random model mean nothing, so only warnings are passed on."""
    quiet = events.gathering_warnings if events.verbose.get() else events.muted
    with connected(verbose=events.verbose.get(), local=True):
        try:
            events.say(f"Training to step {PAUSE_AT} ...")
            with quiet() as first:
                train_run(config, until_step=PAUSE_AT, must_learn=False)
            events.say("Resuming in new workers, then answering ...")
            with quiet() as second:
                record = train_run(config, must_learn=False)
        except (RunFailed, InputError) as error:
            log = Path(config.output, config.name, "error.log")
            details = (
                f"\n{log.read_text(encoding='utf-8')}"
                if events.verbose.get() and log.exists()
                else " --verbose shows more."
            )
            raise type(error)(
                f"The rehearsal failed: {str(error).splitlines()[0]}{details}"
            ) from error
    for warning in (*first, *second):
        if warning.startswith(("Rows are padded", "NF4")):
            events.warn(warning)
    return record


def _first_and_longest(split: Split, among: list[int] | None = None) -> list[int]:
    tokens = TokenFile(split.tokens)
    lengths = np.maximum.reduceat(tokens.lengths, np.flatnonzero(tokens.starts_row))
    rows = np.arange(tokens.rows) if among is None else np.array(among)
    return [*rows[: SAMPLE_ROWS[split.name] - 1].tolist(), int(rows[lengths[rows].argmax()])]


def _sample(split: Split, rows: list[int], folder: Path) -> list[dict[str, Any]]:
    return [
        _source(record.value(), folder / f"{split.name}-{number}.jsonl", file.layout)
        for number, (file, record) in enumerate(split.records(rows))
    ]


def _source(row: Any, path: Path, layout: Layout) -> dict[str, Any]:
    path.write_text(json.dumps(row, default=str))
    return {"path": path, "format": layout.format, "columns": layout.columns, "encoding": "utf-8"}
