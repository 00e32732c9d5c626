"""Runs an autoscaling Ray cluster on this machine until Ctrl-C, to try `raysft submit` on.

It listens on loopback only, wants a token, and leaves any other Ray on the machine alone.
Ray has no public switches for that, so this uses its private names.
"""

import argparse
import os
import shlex
import signal
import site
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import yaml
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.utils import write_ray_address
from ray._raylet import GCS_AUTOSCALER_CLUSTER_CONFIG_KEY, GCS_AUTOSCALER_STATE_NAMESPACE
from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID
from ray.core.generated.autoscaler_pb2 import ClusterConfig

from orchestrator.planning.cluster_file import read_cluster_file
from orchestrator.pool import reaper
from orchestrator.pool.environment import with_variables
from orchestrator.pool.local_ray import LOOPBACK, OBJECT_STORE_BYTES, private_environment


class Head(Node):
    def start_api_server(self, **options: Any) -> None:
        """Unless its home holds the cluster's file, it asks cloud metadata services where it is."""
        home = {"HOME": self.get_temp_dir_path(), "PYTHONUSERBASE": site.getuserbase()}
        with with_variables(home):
            super().start_api_server(**options)


def free_port(wanted: int = 0) -> int:
    with socket.create_server((LOOPBACK, wanted)) as server:
        return server.getsockname()[1]


@contextmanager
def cluster(config: dict[str, Any], port: int) -> Iterator[Node]:
    with private_environment() as folder:
        gcs_port = free_port()
        config["provider"] |= {
            "gcs_address": f"{LOOPBACK}:{gcs_port}",
            "head_node_id": FAKE_HEAD_NODE_ID,
        }
        config_file = folder / "ray_bootstrap_config.yaml"
        config_file.write_text(yaml.safe_dump(config))
        modules = [os.environ.get("PYTHONPATH"), str(Path(__file__).resolve().parent)]
        os.environ.update(
            # Jobs call `python`, which should be this one.
            PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            PYTHONPATH=os.pathsep.join(filter(None, modules)),  # For the node provider.
            # Not the addresses of any other cluster that the user has.
            RAY_ADDRESS=f"{LOOPBACK}:{gcs_port}",
            RAY_API_SERVER_ADDRESS=f"http://{LOOPBACK}:{port}",
            RAY_FAKE_CLUSTER="1",
            RAY_enable_autoscaler_v2="1",
            RAY_CLOUD_INSTANCE_ID=FAKE_HEAD_NODE_ID,
            RAY_OVERRIDE_NODE_ID_FOR_TESTING=FAKE_HEAD_NODE_ID,
            RAY_NODE_TYPE_NAME=config["head_node_type"],
            AUTOSCALER_METRIC_PORT=str(free_port()),
            AUTOSCALER_UPDATE_INTERVAL_S="1",
            # With usage statistics off, Ray still posts one report. This is no address.
            RAY_USAGE_STATS_REPORT_URL="off",
        )
        settings = RayParams(
            node_ip_address=LOOPBACK,
            gcs_server_port=gcs_port,
            num_cpus=0,
            num_gpus=0,
            object_store_memory=OBJECT_STORE_BYTES,
            temp_dir=str(folder),
            autoscaling_config=str(config_file),
            include_dashboard=True,
            dashboard_host=LOOPBACK,
            dashboard_port=port,
            dashboard_agent_listen_port=free_port(),
        )
        try:
            head = Head(settings, head=True, shutdown_at_exit=False, spawn_reaper=False)
            write_ray_address(head.gcs_address, str(folder))
            publish_node_types(head, config_file)
            yield head
        finally:
            end_ray_processes()


def publish_node_types(head: Node, config_file: Path) -> None:
    """Jobs learn from this what can be added. `ray up` tells them by a file in the user's home."""
    types = ClusterConfig()
    for kind in read_cluster_file(config_file):
        resources = {name: int(amount) for name, amount in kind.resources.items()}
        types.node_group_configs.add(resources=resources, max_count=int(kind.count))
    head.get_gcs_client().internal_kv_put(
        GCS_AUTOSCALER_CLUSTER_CONFIG_KEY.encode(),
        types.SerializeToString(),
        overwrite=True,
        namespace=GCS_AUTOSCALER_STATE_NAMESPACE.encode(),
    )


def end_ray_processes() -> None:
    """This script's descendants, but for the reaper, which then removes Ray's folder."""
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if reaper.__file__ not in process.cmdline():
                process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    default = Path(__file__).with_name("cluster.yaml")
    parser.add_argument("file", nargs="?", type=Path, default=default, help="like cluster.yaml")
    parser.add_argument("--port", type=int, default=8265, help="the Jobs API's; 0 takes any")
    arguments = parser.parse_args()
    try:
        config = yaml.safe_load(arguments.file.read_text())
        is_local = config["provider"]["module"] == "local_nodes.LocalNodes"
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        is_local = False
    if not is_local:
        parser.error(f"{arguments.file} should be a copy of {default}, with the same provider.")
    try:
        port = free_port(arguments.port)
    except (OSError, OverflowError):
        parser.error(f"port {arguments.port} is not free. Choose another with --port.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt), cluster(config, port) as head:
        token = shlex.quote(os.environ["RAY_AUTH_TOKEN_PATH"])
        print(
            "The cluster is up, and Ctrl-C ends it. In another terminal:\n\n"
            f"  export RAY_API_SERVER_ADDRESS=http://{LOOPBACK}:{port} RAY_AUTH_TOKEN_PATH={token}\n"
            "  raysft submit examples/triage/train.yaml --fetch fetched\n",
            flush=True,
        )
        while not (dead := head.dead_processes()):
            time.sleep(1)
        sys.exit(f"Ray's {dead[0][0]} has ended, and the cluster with it.")


if __name__ == "__main__":
    main()
