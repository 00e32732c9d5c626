"""The real workers in plain processes on gloo, in place of Ray's, for the many tests of numerics."""

import atexit
import gc
import multiprocessing
import os
import queue
import signal
import tempfile
import traceback
from contextlib import suppress
from dataclasses import replace

from orchestrator.errors import RunFailed
from orchestrator.planning.hardware import Hardware
from orchestrator.pool.failures import WorkerOutOfMemory
from trainers.events import OutOfMemory
from trainers.job import TrainJob

# `make test-gpu` sets it, and then the group is NCCL's.
ON_GPU = os.environ.get("RAYSFT_TEST_DEVICE") == "cuda"
os.environ["DS_ACCELERATOR"] = "cuda" if ON_GPU else "cpu"
CONTEXT = multiprocessing.get_context("forkserver")
if not ON_GPU:  # These imports may start CUDA, which does not survive a fork.
    CONTEXT.set_forkserver_preload(["tests.support.preloaded"])
PATIENCE_SECONDS = 400
_groups = {}


def _serve(rank, size, local_size, meeting, jobs, events):
    import deepspeed
    import torch

    from trainers.distributed.ranks import Ranks, file_store, join
    from trainers.worker import Worker

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if hasattr(
        os, "SCHED_BATCH"
    ):  # gloo's threads spin while one that holds their lock is preempted.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    # DeepSpeed refuses float16 on CPUs that are slow at it; its loss scaling is worth the wait.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    ranks = Ranks(rank, size, local_size, torch.device(f"cuda:{rank}" if ON_GPU else "cpu"))
    join(ranks, file_store(ranks, meeting))
    worker = Worker(ranks)
    _reuse_subgroups()
    gc.freeze()  # Each job collects garbage, and need not look through the libraries for it.
    while True:
        job = jobs.get()
        try:
            outcome = job(worker, ranks) if callable(job) else worker.run(job, events.put)
        except OutOfMemory as error:
            events.put(WorkerOutOfMemory(str(error), traceback.format_exc(), error.doing))
            jobs.get()
        except Exception as error:
            events.put(RunFailed(str(error), traceback.format_exc()))
            jobs.get()
        # Megatron's choice of attention backend, which the next job may not share.
        for name in [name for name in os.environ if name.startswith("NVTE_")]:
            del os.environ[name]
        events.put((rank, outcome if rank == 0 else None))


def _reuse_subgroups():
    """Megatron makes dozens for each job and never lets go of them, and gloo's threads poll for as
    long as one lives. So the same ranks always get the same group."""
    import torch.distributed as dist

    made, new_group = {}, dist.new_group

    def reused(ranks=None, **options):
        if (members := tuple(ranks or ())) not in made:
            made[members] = new_group(ranks, **options)
        return made[members]

    dist.new_group, dist.destroy_process_group = reused, lambda _group: None


class Group:
    def __init__(self, size, local_size):
        self.events = CONTEXT.Queue()
        self.queues = [CONTEXT.Queue() for _ in range(size)]
        self.processes, self.folder = [], tempfile.TemporaryDirectory()
        for rank, jobs in enumerate(self.queues):
            arguments = (rank, size, local_size, f"{self.folder.name}/store", jobs, self.events)
            self.processes.append(CONTEXT.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()

    def next_event(self):
        for _ in range(PATIENCE_SECONDS):
            with suppress(queue.Empty):
                return self.events.get(timeout=1)
            assert all(process.is_alive() for process in self.processes), "a worker died"
        raise TimeoutError

    def send(self, number):
        for process in self.processes:
            os.kill(process.pid, number)

    def end(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def run_on(size, job, report=None, local_size=None, megatron=False):
    """Groups are shared between tests, so each job also checks that the last left nothing behind."""
    key = (size, local_size or size, megatron)  # Megatron leaves a process unfit for the others.
    if key in _groups and not all(process.is_alive() for process in _groups[key].processes):
        _groups.pop(key).end()  # The kernel hangs up on stopped processes when their shell ends.
    if key not in _groups:
        _groups[key] = Group(*key[:2])
    group, outcomes = _groups[key], {}
    try:
        group.send(signal.SIGCONT)
        for jobs in group.queues:
            jobs.put(job)
        while len(outcomes) < size:
            event = group.next_event()
            if isinstance(event, RunFailed):
                print(event.details)
                raise event
            if isinstance(event, tuple):
                outcomes.update([event])
            else:
                report(event)
    except BaseException:
        _groups.pop(key).end()
        raise
    group.send(signal.SIGSTOP)  # Or gloo's threads would poll through all the other tests.
    return outcomes[0]


@atexit.register
def end_groups():
    while _groups:
        _groups.popitem()[1].end()


class GlooPool:
    """Stands in for `Pool`."""

    def __init__(self, *_, local_size=None, mirror=None):
        self.moving = None
        self._local_size = local_size
        self.hardware = Hardware(16 if ON_GPU else 4, on_gpu=ON_GPU)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def survey(self):
        return None

    def check(self, layout):
        pass

    def pause(self):
        raise NotImplementedError

    def release(self):
        pass

    def start(self, layout, *larger):
        self.workers = [
            {"rank": rank, "gpu": ON_GPU, "device": "test", "transports": []}
            for rank in range(layout.world)
        ]

    def run(self, job, report, from_checkpoint=None, until_step=None):
        if isinstance(job, TrainJob):
            job = replace(job, from_checkpoint=from_checkpoint, until_step=until_step)
        return run_on(
            len(self.workers), job, report, self._local_size, megatron=bool(job.engine.megatron)
        )
