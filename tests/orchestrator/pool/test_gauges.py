import json
import re
import time
from functools import partial
from pathlib import Path

import pytest
import torch

from orchestrator.pool.gauges import GAUGES, PREFIX
from tests.support import gloo
from tests.support.tiny import SIZES
from trainers.events import Outcome
from trainers.worker import Worker

DASHBOARD = Path(__file__).parents[3] / "cluster" / "monitoring" / "dashboard.json"
DELAY = 0.15
ENGINES = {
    "ddp": "{engine: ddp, workers: 2}",
    "fsdp": "{engine: fsdp, workers: 2}",
    "zero3": "{engine: deepspeed, zero: 3, workers: 2}",
}


def test_the_dashboard_asks_for_the_metrics_that_are_published():
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel.get("targets", []))
    assert set(re.findall(r"\bray_\w+", queries)) == {f"ray_{PREFIX}{name}" for name in GAUGES}


def _with_a_slow_rank(job, _shared_worker, ranks):
    """Rank 1 dawdles in each down_proj. Gives what each rank's monitor saw."""
    seen, forward = [], torch.nn.Linear.forward

    def slow(layer, inputs):
        if layer.training and layer.in_features == SIZES["intermediate_size"]:
            time.sleep(DELAY)
        return forward(layer, inputs)

    torch.nn.Linear.forward = slow if ranks.rank == 1 else forward
    try:
        worker = Worker(ranks, lambda label, metrics: seen.append({"run": label, **metrics}))
        worker.run(job, lambda _event: None)
    finally:
        torch.nn.Linear.forward = forward
    return ranks.gather(seen)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_slow_rank_shows_though_all_wait_for_it(make_config, train_on_gloo, monkeypatch, engine):
    seen = []

    def run_slowly(pool, job, *_, **__):
        seen.extend(gloo.run_on(2, partial(_with_a_slow_rank, job)))
        return Outcome("paused")

    monkeypatch.setattr(gloo.GlooPool, "run", run_slowly)
    short = ["train.steps=2", "train.micro_batch=2", "lora.targets=q_proj"]
    train_on_gloo(make_config("name=watched", f"parallel={ENGINES[engine]}", *short))
    assert {key for line in seen[1] for key in line} >= GAUGES.keys()
    fast, slow = ([line for line in lines if "loss" in line] for lines in seen)
    for waiting, dawdling in zip(fast, slow, strict=True):
        assert (waiting["run"], waiting["loss"]) == ("watched", dawdling["loss"])
        assert waiting["rank_tokens"] + dawdling["rank_tokens"] > 0
        assert dawdling["rank_compute_seconds"] > DELAY
    waited, computed = (
        min(line[k] for line in fast) for k in ("step_seconds", "rank_compute_seconds")
    )
    assert computed < DELAY < waited
