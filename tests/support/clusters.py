"""A real Ray cluster of logical nodes, on loopback."""

import time
from contextlib import contextmanager

import pytest

from orchestrator.pool.local_ray import private_environment

SMALL = {"num_cpus": 0, "object_store_memory": 80 * 2**20, "include_dashboard": False}


class Nodes:
    def __init__(self, cluster):
        self._cluster, self._added = cluster, 0

    def add(self, gpus, **labels):
        self._added += 1
        address = f"127.0.0.{1 + self._added}"  # Ray Train tells nodes apart by address.
        return self._cluster.add_node(
            num_gpus=gpus, node_ip_address=address, labels=labels, **SMALL
        )

    def remove(self, node):
        self._cluster.remove_node(node, allow_graceful=False)


@contextmanager
def ray_cluster():
    """This process is a driver on it, and commands started within join it."""
    import ray
    from ray.cluster_utils import Cluster

    with private_environment() as folder, pytest.MonkeyPatch.context() as patch:
        (folder / "ray").mkdir()
        patch.setenv("RAY_TMPDIR", str(folder))  # Or it would announce itself to the whole machine.
        head = {"num_gpus": 0, "node_ip_address": "127.0.0.1", "temp_dir": str(folder), **SMALL}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            patch.setenv("RAY_ADDRESS", cluster.address)
            ray.init(cluster.address, log_to_driver=False)
            yield Nodes(cluster)
        finally:
            ray.shutdown()
            cluster.shutdown()


def assert_nothing_left():
    """No placement group, and no actor but Ray's own."""
    import ray
    from ray._private.state import actors

    def left():
        groups = [
            g["name"] or g["bundles"]
            for g in ray.util.placement_group_table().values()
            if g["state"] != "REMOVED"
        ]
        alive = [actor["ActorClassName"] for actor in actors().values() if actor["State"] != "DEAD"]
        return groups + [name for name in alive if name not in ("TrainStateActor", "_StatsActor")]

    deadline = time.monotonic() + 60
    while left() and time.monotonic() < deadline:
        time.sleep(0.2)
    assert left() == []
