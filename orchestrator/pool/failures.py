"""Turns the way in which a worker group failed into the driver's error. Pure."""

from orchestrator.errors import MachineFault, RunFailed, WorkersLost
from orchestrator.pool.messages import Failure, GroupEnded
from trainers.events import Activity, OutOfMemory

# A rank that fails stays connected, so a broken connection means that a process is gone.
BROKEN_CONNECTION = (
    "Connection closed",
    "Connection reset",
    "Broken pipe",
    "remote process exited",
    "Connection was likely closed",
    "Connection refused",
    "Connection timed out",
    "No route to host",
)
LOST_WORKER = ("died", "health check", "unavailable", "preempt", "failed to initialize")
WORKER_DIED = "A worker died: it was killed, perhaps for lack of memory, or its node was lost."
RAYS_MEMORY_KILL = "running low on memory"
HOST_MEMORY = (
    "Ray killed a worker because its node ran out of host memory. Try a lower data.max_length, "
    "train.micro_batch=1, train.recompute=true, model.quantize=nf4, or parallel.engine=fsdp."
)


class WorkerOutOfMemory(RunFailed, OutOfMemory):
    """A worker's `OutOfMemory`, as the driver raises it."""

    def __init__(
        self, message: str, details: str | None = None, doing: Activity = "training"
    ) -> None:
        super().__init__(message, details)
        self.doing = doing


def may_be_an_echo(failure: Failure) -> bool:
    """Whether it may be only what another rank's failure did to this one."""
    in_collective = _broke_connection(failure) or "NCCL" in failure.message
    return in_collective and not failure.out_of_memory


def tells_of_memory(event: object) -> bool:
    if isinstance(event, GroupEnded):
        return RAYS_MEMORY_KILL in (event.error or "")
    return isinstance(event, Failure) and event.out_of_memory is not None


def found_nodes_taken(event: object) -> bool:
    """Whether Ray Train gave up waiting for the nodes that its workers were pinned to."""
    return isinstance(event, GroupEnded) and "startup timed out" in (event.error or "")


def error_of_failure(failure: Failure, workers: int) -> RunFailed:
    named = failure.rank is not None and workers > 1
    message = f"Rank {failure.rank}: {failure.message}" if named else failure.message
    if failure.out_of_memory:
        return WorkerOutOfMemory(message, failure.details, failure.out_of_memory)
    if _broke_connection(failure) and not failure.transient:
        return WorkersLost(WORKER_DIED, failure.details)
    hung = failure.rank is None
    kind = WorkersLost if hung else MachineFault if failure.transient else RunFailed
    return kind(message, failure.details)


def error_of_end(end: GroupEnded, doing_on_cpu: Activity | None) -> RunFailed:
    """Only on CPU does a smaller batch take less of the host's memory."""
    error = end.error or ""
    if tells_of_memory(end):
        if doing_on_cpu:
            return WorkerOutOfMemory(HOST_MEMORY, end.error, doing_on_cpu)
        return RunFailed(HOST_MEMORY, end.error)
    if any(sign in error for sign in LOST_WORKER):
        return WorkersLost(WORKER_DIED, end.error)
    cause = (error.strip().splitlines() or ["no cause was given"])[-1]
    return RunFailed(f"The worker group ended: {cause}", end.error)


def _broke_connection(failure: Failure) -> bool:
    return any(sign in failure.message for sign in BROKEN_CONNECTION)
