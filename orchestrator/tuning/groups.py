"""The sweep's worker groups: as many as the cluster has room for and the trials can use.

They are lent for a turn at a time and not held by Ray Tune's actors, because Tune ends an actor
whenever no trial is waiting for it, as at each rung. The next trial would load the base again.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.errors import InputError, RunFailed
from orchestrator.models.model import Model
from orchestrator.planning.layout import Layout
from orchestrator.pool.placement import Unwanted, Wanted
from orchestrator.pool.protocol import WorkerPool
from orchestrator.training.inputs import Inputs
from orchestrator.training.retries import Retries
from orchestrator.tuning.sweep_state import SweepState

POLL_SECONDS, CLOSING_SECONDS = 0.5, 120


class SweepPool(WorkerPool, Protocol):
    """What a sweep asks of a pool, beyond what every workflow does."""

    @property
    def ready(self) -> bool: ...

    def cpu_nodes(self, layout: Layout) -> int: ...

    def free_groups(self, layout: Layout) -> int: ...

    def sibling(self, config: Config, model: Model, groups: int) -> "SweepPool": ...

    def start(self, layout: Layout, *larger: Layout, wanted: Wanted = ...) -> None: ...


class NoWorkers(RunFailed):
    """The groups were recalled, or none is in place and none could be started."""


@dataclass(eq=False)
class _Group:
    pool: SweepPool
    kind: str
    lent: bool = False


def kind_of(inputs: Inputs) -> str:
    """Trials that are alike in these four can follow each other on one group."""
    return repr((inputs.layout, inputs.config.parallel, inputs.config.env, inputs.model.spec))


class WorkerGroups:
    """Each group has a thread, which starts it, and ends it when it is no longer needed."""

    def __init__(
        self, state: SweepState, most: int, new_pool: Callable[[Inputs], SweepPool]
    ) -> None:
        self._state, self.most, self._new_pool = state, most, new_pool
        self._changed = threading.Condition()
        self._groups: list[_Group] = []
        self._threads: list[threading.Thread] = []
        self._awaited: list[str] = []
        self._refusals: dict[str, InputError] = {}
        self._starting = self._closing = self.recalled = False
        self.failure: NoWorkers | None = None

    @property
    def count(self) -> int:
        return len(self._groups)

    @contextmanager
    def borrow(self, inputs: Inputs) -> Iterator[SweepPool]:
        """Waits for a group."""
        kind = kind_of(inputs)
        with self._changed:
            self._awaited.append(kind)
            try:
                while not (group := self._free_group(kind)):
                    # One at a time, or each would take the nodes that another had just found.
                    if not self._starting and self._wanted(kind):
                        self._starting, run = True, partial(events.bound(self._run), inputs, kind)
                        self._threads.append(threading.Thread(target=run, daemon=True))
                        self._threads[-1].start()
                    self._changed.wait(POLL_SECONDS)
            finally:
                self._awaited.remove(kind)
            group.lent = True
        try:
            yield group.pool
        finally:
            with self._changed:
                group.lent = False
                self._changed.notify_all()

    def recall(self, timeout: float | None = None) -> None:
        """Returns when running jobs have saved and ended. Nothing is lent while `recalled` is set."""
        with self._changed:
            self.recalled = True
            for group in self._groups:
                group.pool.pause()
            self._changed.wait_for(lambda: not any(g.lent for g in self._groups), timeout)

    def close(self) -> None:
        self._closing = True
        self.recall(CLOSING_SECONDS)
        for thread in self._threads:
            thread.join(CLOSING_SECONDS)

    def _free_group(self, kind: str) -> _Group | None:
        if self.failure or self.recalled:
            raise self.failure or NoWorkers("The sweep is stopping.")
        if kind in self._refusals and kind in self._unserved():
            raise self._refusals[kind]
        idle = (group for group in self._groups if group.kind == kind and not group.lent)
        return next((group for group in idle if group.pool.ready), None)

    def _unserved(self) -> set[str]:
        return set(self._awaited) - {group.kind for group in self._groups}

    def _wanted(self, kind: str) -> int:
        """How many more groups of this kind could be used now. The autoscaler is asked for them."""
        with self._changed:
            outranked = self._awaited and kind not in self._awaited
            if self.recalled or outranked or kind in self._refusals:
                return 0
            count = len(self._groups)
            lacking = max(kind in self._unserved(), self._state.runnable - count)
            return max(0, min(lacking, self.most - count))

    def _run(self, inputs: Inputs, kind: str) -> None:
        with suppress(RunFailed), self._new_pool(inputs) as pool:
            start = partial(pool.start, inputs.layout, wanted=partial(self._wanted, kind))
            try:
                # While another group works, waiting for one more is no news.
                with events.muted() if self._groups else nullcontext():
                    Retries(inputs.config.parallel.retries).run(start, lambda *_: None)
            except Unwanted:
                pass
            except InputError as error:
                self._refusals[kind] = error
            except Exception as error:
                if not self._groups:  # Otherwise those that are in place get to all trials.
                    self.failure = NoWorkers(str(error), getattr(error, "details", None))
            else:
                return self._keep(_Group(pool, kind))
            self._starting = False

    def _keep(self, group: _Group) -> None:
        with self._changed:
            self._groups.append(group)
            self._starting = False
            self._changed.notify_all()
            while group.lent or self._is_needed(group):
                self._changed.wait(POLL_SECONDS)
            self._groups.remove(group)

    def _is_needed(self, group: _Group) -> bool:
        """Not if it is spent, if other trials need its nodes, or if there are more groups than trials."""
        if self._closing or not group.pool.ready:
            return False
        surplus = self._unserved() or len(self._groups) > max(1, self._state.unfinished)
        return group.kind in self._awaited or not surplus
