"""When a sweep starts, lends and ends worker groups. The pools here hold nodes and run nothing."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from orchestrator.errors import InputError, RunFailed, WorkersLost
from orchestrator.planning.layout import Layout
from orchestrator.pool.placement import Unwanted
from orchestrator.tuning.groups import NoWorkers, WorkerGroups


class Cluster:
    """Each node holds one group."""

    def __init__(self, nodes, faults):
        self.free, self.faults = threading.Semaphore(nodes), list(faults)
        self.held, self.asked_for = set(), 0


class NodePool:
    ready = paused = False

    def __init__(self, cluster):
        self._cluster = cluster

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self in self._cluster.held:
            self._cluster.held.remove(self)
            self._cluster.free.release()

    def start(self, layout, wanted):
        cluster = self._cluster
        if cluster.faults:
            raise cluster.faults.pop(0)
        while not cluster.free.acquire(timeout=0.01):
            cluster.asked_for = wanted()
            if not cluster.asked_for:
                raise Unwanted
        cluster.held.add(self)
        self.layout, self.ready = layout, True

    def pause(self):
        self.paused = True


@pytest.fixture(autouse=True)
def _prompt(monkeypatch):
    monkeypatch.setattr("orchestrator.tuning.groups.POLL_SECONDS", 0.01)


@contextmanager
def sweep_on(nodes, *faults, most=9):
    cluster, state = Cluster(nodes, faults), SimpleNamespace(runnable=5, unfinished=5)
    groups = WorkerGroups(state, most, lambda _inputs: NodePool(cluster))
    with ThreadPoolExecutor() as others, closing(groups):
        yield groups, cluster, state, others
    assert not cluster.held


def inputs(workers=1):
    config = SimpleNamespace(parallel=SimpleNamespace(retries=1), env={})
    return SimpleNamespace(layout=Layout(workers), config=config, model=SimpleNamespace(spec=""))


def borrowed(groups, workers=1):
    with groups.borrow(inputs(workers)) as pool:
        return pool


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.parametrize(("most", "lacking"), [(9, 4), (3, 2)])
def test_a_waiting_trial_asks_for_nodes_and_takes_the_first_group_that_is_free(most, lacking):
    with sweep_on(1, most=most) as (groups, cluster, _, others):
        with groups.borrow(inputs()) as first:
            waiting = others.submit(borrowed, groups)
            wait_until(lambda: cluster.asked_for == lacking)
        assert waiting.result() is first


def test_groups_grow_with_the_cluster_and_shrink_with_the_trials():
    with sweep_on(1, most=2) as (groups, cluster, state, others):
        with groups.borrow(inputs()) as first:
            waiting = others.submit(borrowed, groups)
            cluster.free.release()
            assert (waiting.result() is first, groups.count) == (False, 2)
            state.unfinished = state.runnable = 1
            wait_until(lambda: cluster.held == {first})
        state.unfinished = state.runnable = 0
        assert borrowed(groups) is first  # For the blind test.


def test_a_group_that_is_spent_or_of_another_kind_makes_way():
    with sweep_on(1) as (groups, *_):
        with groups.borrow(inputs()) as spent:
            spent.ready = False
        assert borrowed(groups) is not spent
        assert [borrowed(groups, workers).layout.world for workers in (2, 1)] == [2, 1]


def test_a_recall_waits_for_running_trials_and_turns_the_others_away():
    with sweep_on(1) as (groups, cluster, _, others):
        with groups.borrow(inputs()) as pool:
            waiting = others.submit(borrowed, groups)
            wait_until(lambda: cluster.asked_for)
            recall = others.submit(groups.recall)
            assert isinstance(waiting.exception(), NoWorkers)
            assert pool.paused and not recall.done()
        recall.result()


def test_a_start_is_tried_again_and_then_ends_the_sweep():
    lost = WorkersLost("A node was lost.")
    with sweep_on(1, lost) as (groups, *_):
        assert borrowed(groups).ready
    with sweep_on(1, lost, lost) as (groups, *_):
        with pytest.raises(NoWorkers, match="A node was lost"):
            borrowed(groups)
        assert groups.failure


def test_a_failed_start_ends_nothing_while_a_group_is_in_place():
    with sweep_on(1) as (groups, cluster, _, others):
        with groups.borrow(inputs()) as first:
            cluster.faults.append(RunFailed("Gave up waiting."))
            waiting = others.submit(borrowed, groups)
            wait_until(lambda: cluster.asked_for)
        assert (waiting.result(), groups.failure) == (first, None)


def test_a_layout_that_is_refused_fails_only_its_own_trials():
    with sweep_on(1, InputError("Too many workers.")) as (groups, *_):
        with pytest.raises(InputError, match="Too many workers"):
            borrowed(groups, workers=2)
        assert borrowed(groups).ready
