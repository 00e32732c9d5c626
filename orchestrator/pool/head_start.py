"""Starts a private Ray while the driver imports what its checks need. No worker starts before those."""

import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module

import ray

from orchestrator.pool.cluster import cluster_address
from trainers.imports import collector_paused

SLOW_IMPORT = "trainers.loading"


def connect_while_importing(connect: Callable[[], None]) -> None:
    if SLOW_IMPORT in sys.modules or ray.is_initialized() or cluster_address():
        return
    # Not the other way round: Ray's processes die with the thread that started them.
    importing = threading.Thread(target=_try_import, daemon=True)
    importing.start()
    connect()
    importing.join()


def _try_import() -> None:
    with collector_paused(), suppress(Exception):  # The checks' own import will say what is wrong.
        import_module(SLOW_IMPORT)
