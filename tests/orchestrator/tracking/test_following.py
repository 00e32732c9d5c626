"""What is read from a folder that is being written, and in which order trials are served."""

import json

from hypothesis import given
from hypothesis import strategies as st

from orchestrator.files.atomic import write_atomically
from orchestrator.tracking import following
from orchestrator.tracking.feed import Feed, scalars_of
from tests.support.folders import metrics_of, write_run


def test_only_numbers_go_out():
    line = {"step": 3, "loss": 1, "tokens": 8, "step_seconds": 2, "note": "x", "gone": None}
    line |= {"flag": True, "grad_norm": float("nan"), "val_loss": 0.5, "memory_gib": 2}
    assert scalars_of(line) == {
        "train/loss": 1,
        "speed/tokens": 8,
        "speed/step_seconds": 2,
        "speed/tokens_per_second": 4,
        "validation/loss": 0.5,
        "memory/memory_gib": 2,
    }


@given(st.lists(st.tuples(st.integers(0, 2000), st.integers(1, 999)), max_size=6))
def test_each_line_comes_once_however_the_file_is_cut_and_rewritten(tmp_path_factory, states):
    """Between two looks, a resume may cut the file back and write the steps with other timings."""
    lines, feed, seen = metrics_of([5, 4, 3, 2, 1]), Feed(tmp_path_factory.getbasetemp()), []
    for length, seconds in [*states, (None, 1)]:
        text = "".join(json.dumps({**line, "step_seconds": seconds}) + "\n" for line in lines)
        write_atomically(feed.folder / "metrics.jsonl", text[:length])
        seen += [(step, "validation/loss" in values) for step, values in feed.news()]
    assert seen == [(line["step"], "val_loss" in line) for line in lines]


class OneAtATime:
    most_open = 1

    def __init__(self):
        self.calls = []

    def takes_now(self, feed):
        return True

    def open(self, feed):
        self.calls.append(feed.folder.name)
        return self

    def log(self, step, values):
        self.calls += [step] if "train/loss" in values else []

    def close(self):
        self.calls.append("closed")


def test_a_trial_keeps_the_tracker_until_it_pauses_or_its_turn_ends(
    real_record, tmp_path, monkeypatch
):
    tracker = OneAtATime()
    mirror = following.Mirror(tracker, tmp_path, lambda *_: None)

    def after(name, losses, status):
        write_run(
            tmp_path / "trials" / name, real_record, metrics_of(losses, every=1), status=status
        )
        tracker.calls.clear()
        mirror.catch_up()
        return tracker.calls

    assert after("a", [3, 2], "running") == ["a", 1]
    assert after("b", [3, 2], "running") == []
    assert after("a", [3, 2, 1], "paused") == [2, "closed", "b", 1]
    assert after("a", [3, 2, 1, 0], "running") == []
    monkeypatch.setattr(following, "TURN_SECONDS", 0)
    assert after("b", [3, 2, 1], "running") == [2, "closed", "a", 1, 2, 3]
