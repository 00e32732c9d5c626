"""Encodes a spool's chunks in order: here, or with Ray Data when there is enough to gain."""

import logging
import os
import pickle
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import Any

import pyarrow as pa

from orchestrator import events
from orchestrator.data.tokens.encoding import Encoded, Encoder
from orchestrator.data.tokens.spool import Spool, unpack
from orchestrator.errors import first_line

# What Ray, Ray Data and a worker's tokenizer take to start, with room to spare.
STARTING_SECONDS = 60
SECONDS_PER_WORKER = 10
MEMORY_PER_WORKER = 2**30


def encoded_chunks(spool: Spool, encoder: Encoder, trial: int) -> Generator[Encoded, None, None]:
    """The first `trial` chunks are encoded here, and tell how long the rest would take."""
    done, started = min(trial, spool.chunks), time.process_time()
    yield from (encoder.encode(spool.read(index)) for index in range(done))
    seconds = (time.process_time() - started) / max(1, done) * (spool.chunks - done)
    if seconds > STARTING_SECONDS:
        try:
            for part in _on_ray(spool, done, seconds, encoder):
                yield part
                done += 1
        except Exception as error:  # Whatever fails there, this process can still do the work.
            events.warn(f"Ray Data failed ({first_line(error)}); going on in one process.")
    yield from (encoder.encode(spool.read(index)) for index in range(done, spool.chunks))


def workers_for(seconds: float, cpus: float, memory: float) -> int:
    """For work that takes one process so long. 0 where one process is quicker."""
    workers = int(min(cpus, memory // MEMORY_PER_WORKER, seconds // SECONDS_PER_WORKER))
    return workers if workers > 1 and seconds - seconds / workers > STARTING_SECONDS else 0


def _on_ray(spool: Spool, first: int, seconds: float, encoder: Encoder) -> Iterator[Encoded]:
    import psutil
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from orchestrator.pool.cluster import connected
    from orchestrator.pool.local_ray import address_of_this_nodes_cluster

    address = os.environ.get("RAY_ADDRESS") or address_of_this_nodes_cluster()
    alone = not ray.is_initialized() and address in (None, "local")
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if alone and not workers_for(seconds, cores, psutil.virtual_memory().available):
        return
    with ExitStack() as stack:
        stack.enter_context(connected(verbose=events.verbose.get()))
        free = ray.available_resources()
        if not (workers := workers_for(seconds, free.get("CPU", 0), free.get("memory", 0))):
            return
        events.say(f"Tokenizing with Ray Data, on {workers} workers.")
        # Other nodes may share no folder with this one, so an actor here hands them their chunks.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        shelf = ray.remote(_Shelf).options(num_cpus=0, scheduling_strategy=here).remote(spool)
        stack.callback(ray.kill, shelf)
        count = spool.chunks - first
        numbers = _quiet_ray_data(stack).range(count, override_num_blocks=count)
        numbers.context.execution_options.preserve_order = True
        parts = numbers.materialize().map_batches(
            _Worker,
            fn_constructor_args=(ray.put(encoder), shelf, first),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=workers),
            num_cpus=1,
        )
        for batch in parts.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield from map(pickle.loads, batch["part"].to_pylist())


def _quiet_ray_data(stack: ExitStack) -> Any:
    import ray.data

    settings = ray.data.DataContext.get_current()
    for name in ("enable_progress_bars", "print_on_execution_start"):
        stack.callback(setattr, settings, name, getattr(settings, name))
        setattr(settings, name, events.verbose.get())
    if not events.verbose.get():
        logger = logging.getLogger("ray.data")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
    return ray.data


class _Shelf:
    def __init__(self, spool: Spool) -> None:
        self._spool = spool

    def chunk(self, index: int) -> bytes:
        return self._spool.packed(index)


class _Worker:
    def __init__(self, encoder: Any, shelf: Any, first: int) -> None:
        import ray

        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Each worker was given one CPU.
        self._encoder: Encoder = encoder if isinstance(encoder, Encoder) else ray.get(encoder)
        self._shelf, self._first = shelf, first

    def __call__(self, numbers: Any) -> Any:
        import ray

        parts = []
        for number in numbers["id"].to_pylist():
            chunk = unpack(ray.get(self._shelf.chunk.remote(self._first + number)))
            parts.append(pickle.dumps(self._encoder.encode(chunk)))
        return pa.table({"part": pa.array(parts, pa.large_binary())})
