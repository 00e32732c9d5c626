from contextlib import contextmanager

from orchestrator.tracking.uploader import Uploader
from tests.support.folders import metrics_of, write_run


class OneAtATime:
    most_open = 1

    def __init__(self, folder):
        self.folder, self.calls = folder, []

    def takes_now(self, feed):
        return True

    def flush(self):
        pass

    @contextmanager
    def open(self, feed):
        self.calls.append(feed.folder.name)
        yield self.log
        self.calls.append("closed")

    def log(self, step, values):
        self.calls += [step] if "train/loss" in values else []


def test_a_trial_keeps_the_tracker_until_it_pauses_or_its_turn_ends(
    real_record, tmp_path, monkeypatch
):
    tracker = OneAtATime(tmp_path)
    uploader = Uploader(tracker)

    def after(name, losses, status):
        write_run(
            tmp_path / "trials" / name, real_record, metrics_of(losses, every=1), status=status
        )
        tracker.calls.clear()
        uploader.catch_up()
        return tracker.calls

    assert after("a", [3, 2], "running") == ["a", 1]
    assert after("b", [3, 2], "running") == []
    assert after("a", [3, 2, 1], "paused") == [2, "closed", "b", 1]
    assert after("a", [3, 2, 1, 0], "running") == []
    monkeypatch.setattr("orchestrator.tracking.uploader.TURN_SECONDS", 0)
    assert after("b", [3, 2, 1], "running") == [2, "closed", "a", 1, 2, 3]
