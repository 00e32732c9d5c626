"""A private Ray for one command: on loopback, behind a token, calling nobody.

Ray has no public switches for all of that, so this module replaces a few of its private names.
"""

import logging
import pkgutil
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, chdir, contextmanager
from pathlib import Path
from typing import Any

from orchestrator.pool import reaper
from orchestrator.pool.environment import with_variables

LOOPBACK = "127.0.0.1"
# Ray puts Unix sockets in its folder, and their paths may be only 107 bytes long.
LONGEST_TEMP_PATH = 20
# Only small messages pass through the object store; tokens and weights are files.
OBJECT_STORE_BYTES = 200 * 2**20
# Ray Train asks a dashboard about its controller, and without an address takes any on the machine.
# Ray knows no such scheme, so it asks nobody.
NO_DASHBOARD = {"RAY_API_SERVER_ADDRESS": "no-dashboard://none"}
# Nobody reads a private Ray's statistics, and each timer that wakes stalls a CPU worker's threads.
QUIET = {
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
    short = parent if len(parent) <= LONGEST_TEMP_PATH else "/tmp"
    folder = Path(tempfile.mkdtemp(prefix="raysft-", dir=short))
    (folder / "token").write_text(secrets.token_hex(32))
    interface = "lo0" if sys.platform == "darwin" else "lo"
    settings = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": None,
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
        stack.enter_context(with_variables(settings))
        _reread_settings()
        stack.enter_context(replaced("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        yield folder


@contextmanager
def without_dashboard() -> Iterator[None]:
    """Even when switched off, the dashboard starts, and asks cloud metadata services where it is."""
    starting = replaced("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    with starting, with_variables(NO_DASHBOARD):
        yield


@contextmanager
def private_ray(*, verbose: bool) -> Iterator[None]:
    import ray

    with private_environment() as folder:
        try:
            # Workers put the driver's folder on their path, where a `trainers` would shadow ours.
            with chdir(folder), without_dashboard():
                ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=OBJECT_STORE_BYTES,
                    log_to_driver=verbose,
                    logging_level=logging.INFO if verbose else logging.CRITICAL,
                    _system_config=QUIET,
                    _temp_dir=str(folder),
                    _node_ip_address=LOOPBACK,
                )
            yield
        finally:
            ray.shutdown(wait_for_processes=True)


def silenced() -> AbstractContextManager[None]:
    """Ray prints its nodes' complaints whatever `log_to_driver` says; ours explain them better."""
    return replaced("ray._private.worker._worker_logs_enabled", False)


def without_command_line() -> AbstractContextManager[None]:
    """Ray would keep it as the job's entrypoint, with any `env.NAME=VALUE` in it."""
    return replaced("ray._private.utils.get_entrypoint_name", lambda: "raysft")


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


@contextmanager
def replaced(name: str, value: Any) -> Iterator[None]:
    """`name` is dotted. If Ray has moved it, this raises before anything has started."""
    path, _, attribute = name.rpartition(".")
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, attribute)
    setattr(owner, attribute, value)
    try:
        yield
    finally:
        setattr(owner, attribute, original)


def _reread_settings() -> None:
    """Ray reads them once, when it is imported."""
    from ray._raylet import AuthenticationTokenLoader, Config

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()
