"""As many worker groups as the cluster holds and the work can use, each taking order after order."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

from orchestrator import events
from orchestrator.errors import InputError, MachineFault, RunFailed
from orchestrator.pool.placement import Unwanted
from orchestrator.pool.pool import Pool
from orchestrator.training.inputs import Inputs

LOOK_SECONDS, CLOSING_SECONDS = 0.5, 120


class NoWorkers(RunFailed):
    """No group is in place and none could be started, so no trial can go on."""


@dataclass(eq=False)
class Order:
    inputs: Inputs
    work: Callable[[Pool], Any]
    result: "Future[Any]" = field(default_factory=Future)

    @property
    def kind(self) -> tuple[Any, ...]:
        """Orders of one kind can follow each other on the same workers."""
        inputs = self.inputs
        return inputs.layout, inputs.config.parallel, inputs.config.env, inputs.model.spec


@dataclass(frozen=True)
class Demand:
    now: int
    """Trials that could train at this moment."""
    later: int
    """Those, and the ones that wait at a rung."""


class Slots:
    """Groups start one at a time, or each would take the nodes that another had just found."""

    def __init__(
        self, most: int, demand: Callable[[], Demand], new_pool: Callable[[Inputs], Pool]
    ) -> None:
        self._most, self._demand, self._new_pool = most, demand, new_pool
        self._changed = threading.Condition()
        self._waiting: list[Order] = []
        self._pools: dict[Pool, tuple[Any, ...]] = {}
        self._threads: list[threading.Thread] = []
        self._pausing = self._closing = False
        self._spawn(self._keep_opening)

    def __len__(self) -> int:
        return len(self._pools)

    def run(self, inputs: Inputs, work: Callable[[Pool], Any]) -> Any:
        """Waits for a group that fits, and gives what `work` does with it."""
        order = Order(inputs, work)
        with self._changed:
            if self._pausing:
                order.result.cancel()
            else:
                self._waiting.append(order)
                self._changed.notify_all()
        return order.result.result()

    def pause(self) -> None:
        """Running jobs save and end; orders are cancelled, until `resume`."""
        with self._changed:
            self._pausing = True
            for pool in self._pools:
                pool.pause()
            while self._waiting:
                self._waiting.pop().result.cancel()

    def resume(self) -> None:
        self._pausing = False

    def close(self) -> None:
        self._closing = True
        self.pause()
        for thread in self._threads:
            thread.join(CLOSING_SECONDS)

    def _spawn(self, target: Callable[..., None], *arguments: Any) -> None:
        thread = threading.Thread(target=events.bound(target), args=arguments, daemon=True)
        thread.start()
        self._threads.append(thread)

    def _wanted(self, kind: tuple[Any, ...]) -> int:
        with self._changed:
            kinds = [order.kind for order in self._waiting]
            if self._pausing or (kinds and kind not in kinds):
                return 0
            unserved = bool(kinds) and kind not in self._pools.values()
            count = len(self._pools)
            return max(0, min(self._most - count, max(unserved, self._demand().now - count)))

    def _keep_opening(self) -> None:
        losses = 0
        while not self._closing:
            with self._changed:
                order = next((o for o in self._waiting if self._wanted(o.kind)), None)
                if order is None:
                    self._changed.wait(LOOK_SECONDS)
                    continue
            try:
                self._open(order)
                losses = 0
            except Unwanted:
                pass
            except Exception as error:
                losses += 1
                if (
                    not isinstance(error, MachineFault)
                    or losses > order.inputs.config.parallel.retries
                ):
                    self._give_up(order.kind, error)

    def _open(self, order: Order) -> None:
        inputs = order.inputs
        pool = self._new_pool(inputs)
        try:
            # While another group works, waiting for one more is no news.
            with events.muted() if self._pools else nullcontext():
                pool.start(inputs.layout, wanted=lambda: self._wanted(order.kind))
        except BaseException:
            pool.close()
            raise
        with self._changed:
            self._pools[pool] = order.kind
        self._spawn(self._serve, pool, order.kind)

    def _give_up(self, kind: tuple[Any, ...], error: Exception) -> None:
        with self._changed:
            if self._pools and not isinstance(error, InputError):
                self._changed.wait(LOOK_SECONDS)  # The groups in place will get to these orders.
                return
            if not isinstance(error, InputError):
                error = NoWorkers(str(error), getattr(error, "details", None))
            for order in [order for order in self._waiting if order.kind == kind]:
                self._waiting.remove(order)
                order.result.set_exception(error)

    def _serve(self, pool: Pool, kind: tuple[Any, ...]) -> None:
        with suppress(RunFailed), pool:
            while order := self._take(pool, kind):
                try:
                    order.result.set_result(order.work(pool))
                except BaseException as error:
                    order.result.set_exception(error)

    def _take(self, pool: Pool, kind: tuple[Any, ...]) -> Order | None:
        """None gives the nodes back: the group is spent, or other work needs them, or none does."""
        with self._changed:
            while pool.ready and not self._closing:
                if order := next((o for o in self._waiting if o.kind == kind), None):
                    self._waiting.remove(order)
                    return order
                unserved = any(order.kind not in self._pools.values() for order in self._waiting)
                if unserved or len(self._pools) > max(1, self._demand().later):
                    break
                self._changed.wait(LOOK_SECONDS)
            del self._pools[pool]
            self._changed.notify_all()
        return None
