"""`raysft netbench --train`. The links themselves are timed on Ray, with the doctor's tests."""

import json

import pytest

from tests.support.cli import raysft, write_config
from tests.support.gloo import GlooPool
from trainers.distributed.transport import ON_SOCKETS


class NodeEach(GlooPool):
    def start(self, *layouts):
        super().start(*layouts)
        for worker in self.workers:
            worker |= {"node": f"node-{worker['rank']}", "transports": ["gloo"]}


def test_a_config_is_timed_over_worker_counts(make_config, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("orchestrator.workflows.netbench.WARM_UP_STEPS", 0)
    monkeypatch.setattr("orchestrator.workflows.netbench.TIMED_STEPS", 1)
    path = write_config(config := make_config("network=rdma"), tmp_path / "c.yaml")
    command = ("netbench", path, "--train", "--workers", "1,2", "--json")
    found = json.loads(raysft(capsys, *command, new_pool=NodeEach).out)
    one, two = found["training"]
    assert (one["workers"], two["workers"], two["step_seconds"]) == (1, 2, sorted(two["rounds"])[1])
    assert two["scaling_efficiency"] == pytest.approx(one["step_seconds"] / two["step_seconds"] / 2)
    assert found["warnings"] == [ON_SOCKETS]
    assert list(config.output.iterdir()) == []
