"""`doctor` on a pool that scales from zero."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import yaml

from orchestrator.diagnosis.worker_kinds import HEAD, describe, worker_kinds
from orchestrator.planning.cluster_file import NodeKind
from orchestrator.pool.inventory import Inventory
from tests.support.namespaces import ISOLATED, require_isolation

UP = Path(__file__).parents[3] / "cluster" / "local" / "up.py"
IDLE_HEAD, GPU_HEAD = NodeKind({HEAD: 1}, 1), NodeKind({HEAD: 1, "CPU": 64, "GPU": 8}, 1)
L4 = NodeKind({"CPU": 48, "GPU": 4, "accelerator_type:L4": 1, "memory": 9}, 4, {"pool": "a"})
EIGHT, CORES = NodeKind({"CPU": 1, "GPU": 8}, 2), NodeKind({"CPU": 8}, 2)
ONE_OF_EIGHT = NodeKind(EIGHT.resources, 1)
NAMES = {"L4": "a node with 48 CPUs, 4 GPUs, L4, pool=a", "8": "a node with 1 CPU, 8 GPUs"}


@pytest.mark.parametrize(
    ("head", "types", "labels", "device", "asked"),
    [
        (IDLE_HEAD, [NodeKind({"CPU": 0}, 1), L4, EIGHT, CORES], {}, "auto", [*NAMES.values()]),
        (IDLE_HEAD, [L4, CORES, CORES], {}, "cpu", [NAMES["L4"], "a node with 8 CPUs"]),
        (IDLE_HEAD, [L4, EIGHT], {"pool": "a"}, "auto", [NAMES["L4"]]),
        (IDLE_HEAD, [L4, EIGHT], {"pool": "b"}, "auto", [NAMES["8"]]),
        (IDLE_HEAD, [L4, NodeKind(EIGHT.resources, 0)], {}, "auto", [NAMES["L4"]]),
        (IDLE_HEAD, [ONE_OF_EIGHT], {}, "auto", [NAMES["8"]]),
        (GPU_HEAD, [ONE_OF_EIGHT, L4], {}, "auto", [NAMES["L4"]]),
        (GPU_HEAD, [ONE_OF_EIGHT, EIGHT], {}, "auto", [NAMES["8"]]),
    ],
)
def test_the_kinds_are_those_that_a_run_could_get(head, types, labels, device, asked):
    inventory = Inventory([head], types)
    kinds = worker_kinds(inventory, labels, inventory.training_resource(device))
    assert [describe(kind) for kind in kinds] == asked


@contextmanager
def pool_of(folder, most, **kinds):
    """Ray's real autoscaler. Gives a way to run `doctor` on its head."""
    require_isolation("nsenter")
    config = yaml.safe_load(UP.with_name("cluster.yaml").read_text()) | {"max_workers": most}
    worker = config["available_node_types"].pop("worker")
    for name, resources in kinds.items():
        own = {"resources": worker["resources"] | resources}
        config["available_node_types"][name] = worker | own | {"max_workers": 1}
    # So short that a node would go while it is examined, unless doctor kept it.
    (folder / "pool.yaml").write_text(yaml.safe_dump(config | {"idle_timeout_minutes": 0.2}))
    with (log := folder / "up.log").open("w") as file:
        command = [*ISOLATED, sys.executable, UP, folder / "pool.yaml", "--port", "0"]
        up = psutil.Popen(command, cwd=folder, stdout=file, stderr=subprocess.STDOUT)
    try:
        while not (settings := dict(re.findall(r"(RAY_\w+)=(\S+)", log.read_text()))):
            assert up.poll() is None, log.read_text()
            time.sleep(0.25)
        home = Path(settings["RAY_AUTH_TOKEN_PATH"]).parent
        provider = yaml.safe_load((home / "ray_bootstrap_config.yaml").read_text())["provider"]
        settings |= {"RAY_ADDRESS": provider["gcs_address"], "RAY_AUTH_MODE": "token"}
        inside = ["nsenter", f"-t{up.pid}", "-U", "-n", "--preserve-credentials"]

        def doctor(*arguments):
            command = [
                *inside,
                sys.executable,
                "-m",
                "orchestrator",
                "doctor",
                *arguments,
                "--json",
            ]
            done = subprocess.run(
                command, env=os.environ | settings, capture_output=True, text=True
            )
            assert done.stdout, done.stderr
            return done, json.loads(done.stdout)

        yield doctor
    finally:
        for process in [*up.children(recursive=True), up]:
            with suppress(psutil.Error):
                if not any(part.endswith("reaper.py") for part in process.cmdline()):
                    process.kill()
        up.wait()


@pytest.fixture
def job(tmp_path, tiny_model, data_files):
    config = {"model": {"path": str(tiny_model())}, "data": {"train": str(data_files["train"])}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(config | {"output": str(tmp_path / "runs")}))
    return tmp_path / "job.yaml"


@pytest.mark.slow
def test_doctor_starts_and_examines_a_node_of_each_kind(tmp_path, job):
    with pool_of(tmp_path, 2, small={"CPU": 1}, large={"CPU": 2}) as doctor:
        done, found = doctor(job, "--wait-minutes", "0")
        assert (done.returncode, len(found["nodes"])) == (1, 1)
        assert sorted(found["unseen"]) == ["a node with 1 CPU", "a node with 2 CPUs"]

        done, found = doctor(job)
    assert "Waiting up to 30 minutes for the autoscaler" in done.stderr
    assert sorted(node["resources"]["cpu"] for node in found["nodes"]) == [0, 1, 2]
    assert all(n["imports"] == {"features": ["train"], "failures": []} for n in found["nodes"])
    assert (done.returncode, found["unseen"], found["problems"]) == (0, [], [])
    assert "across" in {line["scope"] for line in found["collective"]}


@pytest.mark.slow
def test_a_kind_that_does_not_come_is_a_problem(tmp_path, job):
    """The pool has room for one worker, and the larger kind cannot stand in for the smaller."""
    with pool_of(tmp_path, 1, small={"CPU": 1}, large={"CPU": 2}) as doctor:
        done, found = doctor(job, "--wait-minutes", "1.5")
    (problem,), (kind,) = found["problems"], found["unseen"]
    assert problem.startswith(f"The autoscaler did not start {kind} within 1.5 minutes")
    assert (done.returncode, len(found["nodes"])) == (1, 2)
