"""Faults of the machine. benchmarks/chaos.py has more of them."""

import errno
import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import RunFailed
from orchestrator.errors import InputError, WorkersLost
from orchestrator.files.atomic import publish_folder
from orchestrator.pool.heartbeat import Heartbeat, Watchdog
from orchestrator.runs.folder import RunFolder
from orchestrator.training.retries import Retries
from tests.support.chaos import Victim
from tests.support.clusters import assert_nothing_left, ray_cluster
from tests.support.runs import Run, assert_same_curves
from trainers.storage.stores import StoreDown, StoreRefused

FULL = OSError(errno.ENOSPC, "No space left on device")


def test_an_elastic_run_shrinks_grows_drains_and_saves_on_sigterm(
    make_config, tmp_path, train_on_gloo
):
    # Growing has to repay its restart, so the run is endless, and SIGTERM ends it.
    endless = ["train.steps=1000000", "train.eval_every=50", "train.patience=null", "train.lr=1e-4"]
    config = make_config(*endless, "parallel={workers: [1, 2]}")
    with ray_cluster() as nodes:
        nodes.add(1)
        nodes.add(1)
        with Victim(config, nodes, tmp_path) as victim:
            victim.wait_for_step(1)
            victim.remove_node()
            victim.add_node()
            victim.drain_node()
            victim.command.process.send_signal(signal.SIGTERM)
            assert victim.command.finish() == 130
        assert_nothing_left()
    assert "Traceback" not in victim.command.output
    run = Run(config.output / "run")
    attempts, last = run.record["attempts"], run.record["last_step"]
    assert [(attempt["workers"], attempt["status"]) for attempt in attempts if attempt["workers"]] == [
        (2, "failed"), (1, "moved"), (2, "moved"), (1, "interrupted"),
    ]  # fmt: skip
    assert ("drained" in attempts[-2]["cause"], attempts[-2]["steps_lost"]) == (True, 0)
    assert RunFolder(run.folder).checkpoint_steps()[-1] == last
    assert_same_curves(run.curves, train_on_gloo(make_config(*endless, "name=whole"), last).curves)


def test_a_full_disk_is_tried_again_and_its_cost_is_recorded(
    make_config, train_on_gloo, monkeypatch
):
    unbroken, failures = train_on_gloo(make_config("name=whole")), [FULL]

    def publish_or_fail(draft, target, trash):
        """Checkpoints are written while training goes on, so only they come in a known order."""
        if target.name == "step-000006" and failures:
            raise failures.pop()
        publish_folder(draft, target, trash)

    monkeypatch.setattr("orchestrator.runs.checkpoints.publish_folder", publish_or_fail)
    monkeypatch.setattr("orchestrator.training.retries.FIRST_PAUSE_SECONDS", 0)
    run = train_on_gloo(make_config())
    assert_same_curves(run.curves, unbroken.curves)
    spans = [
        (a["status"], a["from_step"], a["to_step"], a["steps_lost"]) for a in run.record["attempts"]
    ]
    assert spans == [("failed", 0, 6, 3), ("finished", 3, 6, 0)]
    assert "No space left" in run.record["attempts"][0]["cause"]
    assert (run.record["steps_lost"], 0 < run.record["useful_share"] < 1) == (3, True)

    failures += [FULL, FULL]
    with pytest.raises(RunFailed, match=r"(?s)No space left.*The same command goes on"):
        train_on_gloo(config := make_config("name=limited", "parallel.retries=1"))
    assert len(Run(config.output / "limited").record["attempts"]) == 2


def test_checkpoints_are_also_taken_by_time(make_config, train_on_gloo):
    run = train_on_gloo(make_config("train.save_minutes=1e-9", "train.keep_checkpoints=9"))
    assert RunFolder(run.folder).checkpoint_steps() == list(range(7))
    assert run.steps_with("val_loss") == [0, 3, 6]


@pytest.mark.parametrize(
    ("error", "again"),
    [
        (WorkersLost("a node went"), True),
        (FULL, True),
        (StoreDown("no answer"), True),
        (RuntimeError("NCCL error: ncclRemoteError"), True),
        (RuntimeError("CUDA out of memory"), False),
        (RunFailed("The loss is NaN"), False),
        (InputError("a bad key"), False),
        (StoreRefused("no such bucket"), False),
        (ValueError("a row says: No space left on device"), False),
    ],
)
def test_only_the_machines_faults_are_tried_again(error, again):
    assert Retries(3).allows(error, 0) == again


@given(st.integers(0, 5), st.lists(st.integers(0, 3), max_size=30))
def test_the_limit_counts_failures_since_the_run_last_got_further(limit, gains):
    retries, saved, in_a_row = Retries(limit), 0, 0
    for gain in gains:
        saved, in_a_row = saved + gain, 1 if gain else in_a_row + 1
        assert retries.allows(WorkersLost(""), saved) == (in_a_row <= limit)


def watched(beats_at, until, moving=True, loading=False):
    watch = Watchdog(3, limit=10, now=0)
    watch.loading = loading
    watch.moved = 0 if moving else None
    for now in range(until):
        for rank, beat in beats_at(now).items():
            watch.hear(rank, beat, now)
    return watch.verdict(until)


def test_the_rank_that_the_others_wait_for_is_named():
    waiting, behind = Heartbeat(1, 8, ""), Heartbeat(2, 7, "")
    assert watched(lambda now: dict.fromkeys(range(3), Heartbeat(now, now, "")), 100) is None
    assert watched(lambda _: {0: waiting, 1: behind, 2: waiting}, 9) is None
    assert watched(lambda _: {0: waiting, 1: behind, 2: waiting}, 12) == ([1], "has hung")
    assert watched(lambda _: {0: waiting, 1: behind, 2: waiting}, 99, moving=False) is None
    assert watched(lambda _: {0: waiting, 1: waiting}, 12) == ([2], "has been frozen")


def test_a_download_or_a_load_has_all_the_time_in_which_it_advances():
    def loading(beat_at, until):
        waiting = Heartbeat(1, 0, "")
        return watched(lambda now: {0: waiting, 1: beat_at(now), 2: waiting}, until, loading=True)

    assert loading(lambda now: Heartbeat(now // 9, 0, "", downloading=True), 999) is None
    polling = loading(lambda now: Heartbeat(2, 0, f"line {now}", downloading=True, reading=now), 12)
    assert polling == ([1], "has downloaded none of the model")
    assert loading(lambda now: Heartbeat(2, 0, "", reading=now // 50), 999) is None
    assert loading(lambda _: Heartbeat(2, 0, ""), 62) == ([1], "has hung")
