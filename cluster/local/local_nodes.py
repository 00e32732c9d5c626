"""The node provider that cluster.yaml names. It runs in the autoscaler's process."""

import uuid
from functools import partial
from typing import Any
from unittest import mock

from ray._private import parameter
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class LocalNodes(FakeMultiNodeProvider):
    def _create_node_with_resources_and_labels(self, *arguments: Any, **options: Any) -> None:
        """A node unpacks a job afresh, which in the head's folder would delete the driver's."""
        own = f"runtime_resources_{uuid.uuid4().hex[:8]}"
        with self.lock:
            settings = partial(parameter.RayParams, runtime_env_dir_name=own)
            with mock.patch.object(parameter, "RayParams", settings):
                super()._create_node_with_resources_and_labels(*arguments, **options)
