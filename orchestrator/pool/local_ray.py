"""A private Ray for one command: on loopback, behind a token, calling nobody.

Ray has no public switches for all of that, so this module, and only this, uses its private names.
"""

import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager
from pathlib import Path
from unittest import mock

from orchestrator.pool import reaper

LOOPBACK = "127.0.0.1"
# Ray puts Unix sockets in its folder, and their paths may be only 107 bytes long.
LONGEST_TEMP_PATH = 20
# Only small messages pass through the object store; tokens and weights are files.
OBJECT_STORE_BYTES = 200 * 2**20
# Nobody reads a private Ray's statistics, and its timers take their share of a laptop's few cores.
RESTFUL = {
    "enable_metrics_collection": False,
    "event_stats": False,
    "task_events_report_interval_ms": 0,
    "debug_dump_period_milliseconds": 0,
    "io_context_event_loop_lag_collection_interval_ms": -1,
    "object_manager_timer_freq_ms": 1000,
    "raylet_check_gc_period_milliseconds": 1000,
    "kill_idle_workers_interval_ms": 1000,
}


@contextmanager
def private_environment() -> Iterator[Path]:
    """Settings that every Ray process started within inherits. Gives a folder for Ray's files."""
    parent = tempfile.gettempdir()
    folder = Path(
        tempfile.mkdtemp(
            prefix="raysft-", dir=parent if len(parent) <= LONGEST_TEMP_PATH else "/tmp"
        )
    )
    (folder / "token").write_text(secrets.token_hex(32))
    interface = "lo0" if sys.platform == "darwin" else "lo"
    settings = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(folder / "token"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_worker_niceness": "0",  # Ray's default lets anything else on a laptop starve training.
        "GLOO_SOCKET_IFNAME": interface,
        "NCCL_SOCKET_IFNAME": interface,
    }
    with ExitStack() as stack:
        # Its input closes when this block ends, or when this process dies.
        command = [sys.executable, "-P", reaper.__file__, str(folder)]
        stack.enter_context(
            subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
        )
        stack.callback(_reread_settings)
        stack.enter_context(mock.patch.dict(os.environ, settings))
        os.environ.pop("RAY_AUTH_TOKEN", None)
        _reread_settings()
        stack.enter_context(mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Even when switched off, the dashboard starts, and asks cloud metadata services where it is.
        stack.enter_context(mock.patch("ray._private.node.Node.start_api_server"))
        yield folder


@contextmanager
def private_ray(*, verbose: bool) -> Iterator[None]:
    import ray

    with private_environment() as folder:
        try:
            # Workers put the driver's folder on their path, where a `trainers` would shadow ours.
            with chdir(folder), without_observers(logs=verbose):
                ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    log_to_driver=verbose,
                    logging_level=logging.INFO if verbose else logging.CRITICAL,
                    _system_config=_system_config(),
                    _temp_dir=str(folder),
                    _node_ip_address=LOOPBACK,
                )
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


def _system_config() -> dict[str, object]:
    """What the user has set in the environment stands."""
    # Ray starts an idle process for each core. Of a few, most will serve the first worker group.
    preloading = {"preload_python_modules": ["ray.train"]} if (os.cpu_count() or 1) <= 4 else {}
    settings = {**RESTFUL, **preloading}
    return {name: value for name, value in settings.items() if f"RAY_{name}" not in os.environ}


@contextmanager
def without_observers(*, logs: bool) -> Iterator[None]:
    with ExitStack() as stack:
        # The node's agent then starts as in an install without the dashboard.
        stack.enter_context(mock.patch("ray._private.utils.get_dashboard_dependency_error"))
        if not logs:
            stack.enter_context(mock.patch("ray._private.node.Node.start_log_monitor"))
        yield


def silenced() -> AbstractContextManager[object]:
    """Ray prints its nodes' complaints whatever `log_to_driver` says; ours explain them better."""
    return mock.patch("ray._private.worker._worker_logs_enabled", False)


def without_command_line() -> AbstractContextManager[object]:
    """Ray would keep it as the job's entrypoint, with any `env.NAME=VALUE` in it."""
    return mock.patch("ray._private.utils.get_entrypoint_name", lambda: "raysft")


def address_of_this_nodes_cluster() -> str | None:
    """What `ray start` left on this machine, if that cluster is still up."""
    from ray._private.utils import read_ray_address

    address: str | None = read_ray_address()
    return address if address and answers(address) else None


def answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def _reread_settings() -> None:
    """Ray reads them once, when it is imported."""
    from ray._raylet import AuthenticationTokenLoader, Config

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
