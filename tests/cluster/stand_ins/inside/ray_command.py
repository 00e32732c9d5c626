"""`ray` on a stand-in node: Ray's own, on the node's loopback address, and never its `stop`."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

from relay import call

if "stop" in sys.argv:  # Ray's would look for processes to end by their names.
    sys.exit(call("end_daemons"))

from ray.scripts.scripts import main

with ExitStack() as stack:
    if sys.argv[1] == "start":
        sys.argv += [
            f"--node-ip-address={os.environ['STAND_IN_ADDRESS']}",
            f"--object-store-memory={80 * 2**20}",
            # The nodes share their ports.
            *(
                f"--{name}-port=0"
                for name in ("min-worker", "max-worker", "dashboard-agent-listen")
            ),
        ]
        if "--head" not in sys.argv:
            stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", True))
        # Without this file the dashboard asks cloud metadata services where it is.
        if not (Path.home() / "ray_bootstrap_config.yaml").exists():
            stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
            stack.enter_context(mock.patch("ray._private.node.Node.start_log_monitor"))
            stack.enter_context(mock.patch("ray._private.utils.get_dashboard_dependency_error"))
    main()
