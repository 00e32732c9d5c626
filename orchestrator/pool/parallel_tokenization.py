"""Tokenizes a split's chunks with Ray Data, when there is enough to gain.

Every command imports this as it starts, so the libraries are imported where they are used.
"""

import logging
import os
import pickle
import sys
import time
from contextlib import AbstractContextManager, ExitStack
from itertools import islice
from typing import TYPE_CHECKING, Any

from orchestrator import events
from orchestrator.data.tokens.executor import FEW_CHUNKS, Results, executor, in_this_process
from orchestrator.errors import first_line

if TYPE_CHECKING:
    from orchestrator.data.tokens.chunks import ChunkFile
    from orchestrator.data.tokens.tokenization import RowTokenizer

# What Ray, Ray Data and a worker's tokenizer take to start, with room to spare.
STARTING_SECONDS = 60
SECONDS_PER_WORKER = 10
MEMORY_PER_WORKER = 2**30


def tokenizing_on_ray() -> AbstractContextManager[None]:
    """Data that is prepared within may be spread over the cluster, or this machine's cores."""
    return events.setting(executor, _where_quickest)


def _where_quickest(chunks: "ChunkFile", tokenizer: "RowTokenizer") -> Results:
    """The first few chunks are tokenized here, and tell how long the rest would take."""
    done, started = min(FEW_CHUNKS, len(chunks)), time.process_time()
    yield from islice(in_this_process(chunks, tokenizer), done)
    seconds = (time.process_time() - started) / FEW_CHUNKS * (len(chunks) - done)
    if seconds > STARTING_SECONDS:
        try:
            for result in _on_ray(chunks, tokenizer, done, seconds):
                yield result
                done += 1
        except Exception as error:  # Whatever fails there, this process can still do the work.
            events.warn(f"Ray Data failed ({first_line(error)}); going on in one process.")
    yield from in_this_process(chunks, tokenizer, done)


def workers_for(seconds: float, cpus: float, memory: float) -> int:
    """For work that takes one process so long. 0 where one process is quicker."""
    workers = int(min(cpus, memory // MEMORY_PER_WORKER, seconds // SECONDS_PER_WORKER))
    return workers if workers > 1 and seconds - seconds / workers > STARTING_SECONDS else 0


def _on_ray(chunks: "ChunkFile", tokenizer: "RowTokenizer", first: int, seconds: float) -> Results:
    import psutil
    import ray.data

    from orchestrator.pool.cluster import cluster_address, connected
    from orchestrator.pool.inventory import NODE_ID

    alone = not ray.is_initialized() and cluster_address() is None
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if alone and not workers_for(seconds, cores, psutil.virtual_memory().available):
        return
    verbose = events.verbose.get()
    with connected(verbose=verbose), ExitStack() as stack:
        free = ray.available_resources()
        if not (workers := workers_for(seconds, free.get("CPU", 0), free.get("memory", 0))):
            return
        events.say(f"Tokenizing with Ray Data, on {workers} workers.")
        # Other nodes may share no folder with this one, so an actor here hands them their chunks.
        here = {NODE_ID: ray.get_runtime_context().get_node_id()}
        file = ray.remote(num_cpus=0, label_selector=here)(type(chunks)).remote(**vars(chunks))
        stack.callback(ray.kill, file)
        if not verbose:
            logger = logging.getLogger("ray.data")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        left = list(range(first, len(chunks)))
        numbers = ray.data.from_items(left, override_num_blocks=len(left))
        numbers.context.execution_options.preserve_order = True
        numbers.context.enable_progress_bars = numbers.context.print_on_execution_start = verbose
        results = numbers.map_batches(
            _Worker,
            fn_constructor_args=(ray.put(tokenizer), file),
            batch_size=None,
            batch_format="pyarrow",
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=workers, initial_size=workers),
            num_cpus=1,
        )
        for batch in results.iter_batches(batch_size=None, batch_format="pyarrow"):
            yield from map(pickle.loads, batch["result"].to_pylist())


class _Worker:
    def __init__(self, tokenizer: Any, file: Any) -> None:
        import ray

        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Each worker was given one CPU.
        self._tokenizer: RowTokenizer = ray.get(tokenizer)
        self._file = file

    def __call__(self, numbers: Any) -> Any:
        import pyarrow as pa
        import ray

        from orchestrator.data.tokens.chunks import unpack

        packed = ray.get([self._file.packed.remote(n) for n in numbers["item"].to_pylist()])
        results = [pickle.dumps(self._tokenizer.tokenize(unpack(chunk))) for chunk in packed]
        return pa.table({"result": pa.array(results, pa.large_binary())})
