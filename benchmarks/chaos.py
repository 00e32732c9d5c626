"""Seeded faults against real runs on a real cluster of logical nodes, with a tiny model.

    python -m benchmarks.chaos [SEED [RUN ...]]

It needs SeaweedFS for the runs on S3, and the right to mount a small disk that it can fill.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OMP_WAIT_POLICY="PASSIVE")

from benchmarks.ray_train_alone import seconds_after_lost_node
from orchestrator import load_config
from orchestrator.runs.copies import local_run
from tests.support import s3, tiny
from tests.support.chaos import Victim
from tests.support.clusters import ray_cluster
from tests.support.runs import CURVES, Run

STEPS, BATCH = 800, 48
# For each run. A node joins before each one that goes, so there are one or two.
STORMS = {
    "folder-1": ["remove_node", "drain_node", "kill_worker", "kill_during_save", "fill_disk"],
    "folder-2": ["remove_node", "freeze_rank", "kill_driver", "fill_disk", "kill_during_save"],
    "s3": [
        "remove_node",
        "drain_node",
        "stop_store",
        "kill_driver",
        "kill_worker",
        "freeze_rank",
        "stop_store",
    ],
    "folder-3": ["drain_node", "kill_worker", "kill_during_save"],
}
ROUNDS_ALONE = 3


def make_config(scratch, name, output):
    return load_config(
        {
            "name": name,
            "output": output,
            "model": {"path": scratch / "model"},
            "data": {"train": scratch / "train.jsonl", "validation": scratch / "validation.jsonl"},
            "train": {
                "steps": STEPS,
                "global_batch": BATCH,
                "lr": 3e-4,
                "eval_every": 10,
                "patience": None,
            },
            "parallel": {"workers": [1, 2], "hang_minutes": 0.25, "labels": {"run": name}},
        }
    )


def suffer(config, faults, chance, nodes, scratch, store):
    """Gives the run, the faults as they came, and the seconds from each lost node to a step."""
    nodes.add(1, run=config.name)
    nodes.add(1, run=config.name)
    done = []
    with Victim(config, nodes, scratch, store) as victim:
        for fault in chance.sample(faults, len(faults)):
            victim.wait_for_step(victim.step + chance.randint(3, 15))
            if fault.endswith("_node") and len(victim.record["hardware"]) == 1:
                victim.add_node()
                done.append("add_node")
                victim.wait_for_step(victim.step + chance.randint(3, 15))
            getattr(victim, fault)()
            done.append(fault)
        if victim.command.process.wait():
            sys.exit(f"The run {config.name} was lost.")
    for node in list(nodes.by_id.values()):
        nodes.remove(node)
    return Run(local_run(f"{config.output}/{config.name}")), done, victim.recoveries


def main(seed, names):
    chance, runs, faults, recoveries = random.Random(seed), {}, Counter(), []
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["RAYSFT_CACHE"] = str(scratch / "cache")
        for folder in ("disk", "s3"):
            (scratch / folder).mkdir()
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", scratch / "disk"], check=True
        )
        stack.callback(subprocess.run, ["umount", "--lazy", scratch / "disk"])
        tiny.make_model(scratch / "model", "llama")
        for name, count in (("train", 10 * BATCH), ("validation", 7)):
            tiny.write_jsonl(scratch / f"{name}.jsonl", tiny.uneven_rows(count, count))
        store, nodes = (
            stack.enter_context(s3.s3_server(scratch / "s3")),
            # Nodes are checked, and workers started, as on a real cluster.
            stack.enter_context(ray_cluster(forked=False, health_check_period_ms=3000)),
        )
        for name, storm in {"unbroken": [], **{name: STORMS[name] for name in names}}.items():
            config = make_config(
                scratch, name, "s3://bucket/runs" if name == "s3" else scratch / "disk"
            )
            runs[name], done, seconds = suffer(config, storm, chance, nodes, scratch, store)
            faults.update(done)
            recoveries += seconds
        show_runs(runs, faults)
        if not recoveries:
            return
        show_recovery("raysft", recoveries)
        alone = [seconds_after_lost_node(nodes, scratch) for _ in range(ROUNDS_ALONE)]
        show_recovery("Ray Train alone", alone)


def show_runs(runs, faults):
    unbroken = runs.pop("unbroken")
    print(f"\n{faults.total()} faults: {dict(faults)}")
    for name, run in runs.items():
        pairs = (zip(run.curves[key], unbroken.curves[key], strict=True) for key in CURVES)
        worst = max(abs(a - b) for pair in pairs for a, b in pair)
        drains = [
            a["steps_lost"] for a in run.record["attempts"] if "drained" in (a["cause"] or "")
        ]
        print(
            f"{name}: {run.record['status']}, {len(run.record['attempts'])} attempts, "
            f"{run.record['steps_lost']} steps lost, by drains {drains}; off the unbroken curve by {worst:.1e}"
        )


def show_recovery(who, seconds):
    each = ", ".join(f"{one:.1f}" for one in seconds)
    print(
        f"Lost node to next step, {who}: median {statistics.median(seconds):.1f} s of {each}",
        flush=True,
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 0, sys.argv[2:] or STORMS)
