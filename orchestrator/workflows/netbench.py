"""`raysft netbench`: the links' speed, or a config's step, over worker counts and networks."""

import shutil
import statistics
import uuid
from itertools import product
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.loading import load
from orchestrator.config.schema import Config
from orchestrator.diagnosis.collectives import time_collectives
from orchestrator.pool.cluster import connected
from orchestrator.pool.placement import selected_labels
from orchestrator.pool.pool import Pool
from orchestrator.pool.protocol import NewPool
from orchestrator.runs.copies import local_run
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.output import lasting_output, run_location
from orchestrator.workflows.train import sharing_ray, train_run
from trainers.distributed import transport
from trainers.storage.stores import Store

SMALLEST_BYTES, SIZE_FACTOR, COLLECTIVE_ROUNDS = 2**10, 16, 10
ROUNDS, WARM_UP_STEPS, TIMED_STEPS = 3, 3, 5


def measure_collectives(
    config: Config | None, workers: list[int], networks: list[str], largest_mib: int
) -> list[dict[str, Any]]:
    labels, env = (selected_labels(config.parallel), config.env) if config else ({}, {})
    largest = largest_mib * 2**20
    smaller = (SMALLEST_BYTES * SIZE_FACTOR**n for n in range(8))
    sizes = [*(size for size in smaller if size < largest), largest]
    lines = []
    with connected(verbose=events.verbose.get()):
        for count, network in product(workers or [0], networks):
            found = time_collectives(
                labels, transport.SETTINGS[network] | env, sizes, COLLECTIVE_ROUNDS, count or None
            )
            if across := next((line for line in found if line["scope"] == "across"), None):
                _warn_without_rdma(network, across["transports"])
            lines += [{"network": network, **line} for line in found]
    return lines


def measure_training(
    config: Config, workers: list[int], networks: list[str], new_pool: NewPool = Pool
) -> list[dict[str, Any]]:
    """The settings take turns, so that a slow spell of the cluster falls on all of them."""
    steps = WARM_UP_STEPS + TIMED_STEPS
    short: dict[str, Any] = {
        "output": lasting_output(config), "sweep": None, "tracking": {}, "data.test": None,
        "blind_test": {}, "train.steps": steps, "train.eval_every": steps, "train.warmup": 0,
        "parallel.max_workers": None,
    }  # fmt: skip
    settings = list(product(sorted(workers or [config.parallel.workers]), networks))
    configs = [
        load(config, {**short, "parallel.workers": n, "network": net}) for n, net in settings
    ]
    timed: list[list[tuple[float, list[str]]]] = [[] for _ in configs]
    with sharing_ray(new_pool):
        for number, (index, (count, network)) in product(range(1, ROUNDS + 1), enumerate(settings)):
            timed[index].append(_time_step(configs[index], new_pool))
            events.say(
                f"Round {number}, {count} workers, {network}: {timed[index][-1][0]:.3f} s a step"
            )
    medians = [statistics.median(seconds for seconds, _ in rounds) for rounds in timed]
    return [
        {
            "workers": count,
            "network": network,
            "transports": rounds[-1][1],
            "step_seconds": median,
            "rounds": [seconds for seconds, _ in rounds],
            "scaling_efficiency": medians[0] * settings[0][0] / (median * count),
        }
        for (count, network), rounds, median in zip(settings, timed, medians, strict=True)
    ]


def _time_step(config: Config, new_pool: NewPool) -> tuple[float, list[str]]:
    config = load(config, {"name": f".netbench-{uuid.uuid4().hex[:12]}"})
    location = run_location(config)
    # A run that fails stays, for its error.log.
    with events.muted():
        record = train_run(config, new_pool, must_learn=False, report=None)
    metrics = RunFolder(copy := local_run(location)).read_metrics()
    shutil.rmtree(copy)
    if not isinstance(location, Path):
        Store(location).delete_folder("")
    seconds = [line["step_seconds"] for line in metrics if "step_seconds" in line][WARM_UP_STEPS:]
    assert record.hardware
    transports = record.hardware[0].transports
    if len({worker.node for worker in record.hardware}) > 1:
        _warn_without_rdma(config.network, transports)
    return statistics.median(seconds), transports


def _warn_without_rdma(network: str, transports: list[str]) -> None:
    if network == "rdma" and (lack := transport.lack_of_rdma(transports)):
        events.warn(lack)
