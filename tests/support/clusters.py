"""A real Ray cluster of logical nodes, on loopback."""

import atexit
import json
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest

from orchestrator.pool.local_ray import (
    QUIET,
    private_environment,
    replaced,
    silenced,
    without_dashboard,
)
from tests.support import fork_server

RAYS_OWN = ("TrainStateActor", "_StatsActor", "_AutoscalingCoordinatorActor")
SMALL = {"num_cpus": 0, "object_store_memory": 80 * 2**20, "include_dashboard": False}
# Ray takes a node for dead after five checks, which by default are three seconds apart.
PROMPT = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}


@contextmanager
def without_observers():
    """A node starts no log monitor, and its agent starts as in an install without the dashboard."""
    with (
        replaced("ray._private.utils.get_dashboard_dependency_error", ImportError),
        replaced("ray._private.node.Node.start_log_monitor", lambda _node: None),
    ):
        yield


@cache
def fork_servers_address():
    """One server does for all the clusters of this process."""
    folder = tempfile.TemporaryDirectory(prefix="raysft-", dir="/tmp")  # A socket's path is short.
    command = [sys.executable, "-m", fork_server.__name__, "serve", path := f"{folder.name}/socket"]
    root, pipe = Path(__file__).parents[2], subprocess.PIPE
    server = subprocess.Popen(command, cwd=root, stdin=pipe, stdout=pipe, start_new_session=True)
    atexit.register(folder.cleanup)
    atexit.register(server.communicate)
    assert b"ready\n" in server.stdout
    return path


class Nodes:
    def __init__(self, cluster, launcher):
        self._cluster, self._launcher, self._added, self.by_id = cluster, launcher, 0, {}

    def add(self, gpus, *, forked=True, **labels):
        """Unless they are `forked`, its workers import everything anew, in the node's environment."""
        self._added += 1
        address = f"127.0.0.{1 + self._added}"  # Ray Train tells nodes apart by address.
        options = SMALL | (self._launcher if forked else {})
        node = self._cluster.add_node(
            num_gpus=gpus, node_ip_address=address, labels=labels, **options
        )
        self.by_id[node.node_id] = node
        return node

    def remove(self, node):
        """Without a word to the others, as when a machine is switched off."""
        del self.by_id[node.node_id]
        raylet = node.all_processes["raylet"][0].process
        with suppress(psutil.NoSuchProcess):
            parent = psutil.Process(raylet.pid)
            for process in [parent, *parent.children(recursive=True)]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        self._cluster.remove_node(node, allow_graceful=False)

    def drain(self, node):
        """The notice that a cloud gives before it takes a spot machine back."""
        from ray._raylet import GcsClient
        from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION

        deadline = int(1000 * (time.time() + 120))
        client = GcsClient(self._cluster.address)
        assert client.drain_node(node.node_id, DRAIN_NODE_REASON_PREEMPTION, "spot", deadline)[0]


@contextmanager
def ray_cluster(*, metrics=False, forked=sys.platform == "linux", **settings):
    """This process is a driver on it, and commands started within join it.

    Each node's agent for `metrics` would cost the other tests a share of their two cores.
    `settings` are Ray's own.
    """
    import ray
    from ray.cluster_utils import Cluster

    with private_environment() as folder, without_dashboard(), ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        if not metrics:
            stack.enter_context(without_observers())
        (folder / "ray").mkdir()
        patch.setenv("RAY_TMPDIR", str(folder))  # Or it would announce itself to the whole machine.
        launcher = {"setup_worker_path": fork_server.__file__} if forked else {}
        if forked:
            patch.setenv(fork_server.ADDRESS, fork_servers_address())
        head = {"num_gpus": 0, "node_ip_address": "127.0.0.1", "temp_dir": str(folder), **SMALL}
        head["_system_config"] = ({} if metrics else QUIET) | PROMPT | settings
        cluster = Cluster(initialize_head=True, head_node_args=head | launcher)
        try:
            patch.setenv("RAY_ADDRESS", cluster.address)
            ray.init(cluster.address, log_to_driver=False)
            # A command silences only a Ray that it joined itself, and leaves it before it prints.
            with silenced():
                yield Nodes(cluster, launcher)
        finally:
            ray.shutdown()
            cluster.shutdown()


def autoscaler_requests():
    from ray.experimental.internal_kv import _internal_kv_get

    return json.loads(_internal_kv_get(b"autoscaler_resource_request") or "[]")


def assert_nothing_left():
    """No placement group, no request to the autoscaler, and no actor but Ray's own."""
    import ray
    from ray._private.state import actors

    def left():
        groups = [
            g["name"] or g["bundles"]
            for g in ray.util.placement_group_table().values()
            if g["state"] != "REMOVED"
        ]
        alive = [actor["ActorClassName"] for actor in actors().values() if actor["State"] != "DEAD"]
        return groups + autoscaler_requests() + [name for name in alive if name not in RAYS_OWN]

    deadline = time.monotonic() + 60
    while left() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert left() == []
