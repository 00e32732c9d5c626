"""The node provider that cluster.yaml names. It runs in the autoscaler's process."""

import uuid
from functools import partial
from typing import Any

from ray._private.parameter import RayParams
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider

from orchestrator.pool.local_ray import replaced


class LocalNodes(FakeMultiNodeProvider):
    def _create_node_with_resources_and_labels(self, *arguments: Any, **options: Any) -> None:
        """A node unpacks a job afresh, which in the head's folder would delete the driver's."""
        own = f"runtime_resources_{uuid.uuid4().hex[:8]}"
        settings = partial(RayParams, runtime_env_dir_name=own)
        with self.lock, replaced("ray._private.parameter.RayParams", settings):
            super()._create_node_with_resources_and_labels(*arguments, **options)
