"""A rehearsal's config: the user's own, with a small model, a few rows and a few steps."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from orchestrator import events
from orchestrator.config.loading import load
from orchestrator.config.schema import Config
from orchestrator.data.layout import AUTO, Layout
from orchestrator.data.tokens.splits import Split
from orchestrator.errors import RunFailed, first_line
from orchestrator.planning.parallel_keys import flow_style
from orchestrator.training.inputs import Inputs
from orchestrator.training.shrinking import write_small_model
from trainers.batching.tokens import TokenFile

STEPS, PAUSE_AT, BATCH = 4, 2, 4
SAMPLE_ROWS = {"train": 8, "validation": 3, "test": 3}
# Generation is rehearsed on this where the user has no test row that training never saw.
STAND_IN = {"prompt": "This is a rehearsal. Say anything."}


def small_config(
    inputs: Inputs, parallel: dict[str, Any], unseen: list[int], scratch: Path
) -> Config:
    """Writes its model and rows into `scratch`. `unseen` are the test rows that training never saw."""
    config, data, kind = inputs.config, inputs.data, inputs.shape.kind
    least_layers = max(2, parallel["pp"] * (parallel["interleave"] or 1))
    try:
        layers = write_small_model(inputs.model, scratch / "model", least_layers)
    except Exception as error:  # Each architecture has rules of its own between its sizes.
        raise RunFailed(
            f"A small {kind} could not be built, so it cannot be rehearsed: {first_line(error)}"
        ) from error
    if data.test and unseen:
        test = _sample(data.test, scratch, unseen)
    else:
        test = [_source(STAND_IN, scratch / "test.jsonl", AUTO)]
    overrides = {
        "output": scratch,
        "name": "rehearsal",
        "model.path": scratch / "model",
        "model.revision": None,
        "model.adapter": None,  # It was checked against the real model, and fits no other.
        "model.dtype": "float32",
        "model.check_end_of_turn": False,  # That was checked on the real one.
        "data.train": _sample(data.train, scratch),
        "data.validation": _sample(data.validation, scratch),
        "data.test": test,
        "data.test_fraction": None,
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
        "blind_test.judge": None,
        "blind_test.workers": min(parallel["workers"], 2),
    }
    small = load(config, overrides)
    events.say(
        f"Rehearsing on a random {kind} of {layers} layers, with parallel: {flow_style(small)}",
        "strong",
    )
    return small


def _sample(split: Split, folder: Path, among: list[int] | None = None) -> list[dict[str, Any]]:
    """Its first rows and its longest, each as a source of its own."""
    tokens = TokenFile(split.tokens)
    lengths = np.maximum.reduceat(tokens.lengths, np.flatnonzero(tokens.starts_row))
    rows = np.arange(tokens.rows) if among is None else np.array(among)
    chosen = [*rows[: SAMPLE_ROWS[split.name] - 1].tolist(), int(rows[lengths[rows].argmax()])]
    return [
        _source(record.value(), folder / f"{split.name}-{number}.jsonl", file.layout)
        for number, (file, record) in enumerate(split.records(chosen))
    ]


def _source(row: Any, path: Path, layout: Layout) -> dict[str, Any]:
    path.write_text(json.dumps(row, default=str))
    reading = {"format": layout.format, "columns": layout.columns, "system": layout.system}
    return {"path": path, "encoding": "utf-8", **reading}
