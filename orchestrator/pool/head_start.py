"""Starts a private Ray while the driver imports what its checks need. No worker starts before those."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import ray

from orchestrator.config.data_section import DataSection
from orchestrator.pool.cluster import cluster_address
from trainers.imports import collector_paused

SLOW_IMPORT = "trainers.modeling.loading"
SMALL_BYTES = 32 * 2**20


def connect_while_importing(connect: Callable[[], object], data: DataSection) -> None:
    paths = [source if isinstance(source, Path) else source.path for source in data.train]
    if not all(path and _is_small_file(path) for path in paths):
        return
    if SLOW_IMPORT in sys.modules or ray.is_initialized() or cluster_address():
        return
    # Not the other way round: Ray's processes die with the thread that started them.
    importing = threading.Thread(target=_try_import, daemon=True)
    importing.start()
    try:
        with suppress(Exception):  # The command connects again, and records what is wrong.
            connect()
    finally:
        importing.join()


def _is_small_file(path: Path) -> bool:
    """A missing one is refused sooner without Ray, and a large one may want a Ray of its own."""
    with suppress(OSError):
        return path.is_file() and path.stat().st_size < SMALL_BYTES
    return False


def _try_import() -> None:
    with collector_paused(), suppress(Exception):  # The checks' own import will say what is wrong.
        import_module(SLOW_IMPORT)
