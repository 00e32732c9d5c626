"""The follower: a process that keeps one tracker level with a run's folder, or a sweep's.

Its arguments are the tracker, the folder and the `tracking` section. A line on its input asks it to
send what is left and end; the end of its input means that the driver has died.
"""

import json
import os
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from orchestrator.config.tracking_section import TrackingSection
from orchestrator.errors import first_line
from orchestrator.runs.names import (
    RECORD_FILE,
    SWEEP_FILE,
)
from orchestrator.runs.record import Record
from orchestrator.runs.sweep import SweepRecord
from orchestrator.tracking.feed import Feed
from orchestrator.tracking.tracker import Tell, TrackedRun, Tracker

POLL_SECONDS = 1.0
# With room for one run only, trials that train side by side take turns of this length.
TURN_SECONDS = 60.0
ORPHAN_SECONDS = 2.0
LINES_BETWEEN_SIGNS = 1000


class Mirror:
    def __init__(self, tracker: Tracker, folder: Path, tell: Tell) -> None:
        self._tracker, self._folder, self._tell = tracker, folder, tell
        self._feeds: dict[Path, Feed] = {}
        self._open: dict[Feed, tuple[TrackedRun, float]] = {}

    def catch_up(self) -> None:
        self._look()
        self._send(filter(self._tracker.takes_now, self._feeds.values()), TURN_SECONDS)

    def finish(self) -> None:
        self._look()
        sweep = SweepRecord.read(self._folder / SWEEP_FILE)
        record = Record.read(self._folder / RECORD_FILE)
        if sweep and sweep.best and record and record.blind_test and sweep.best.owns(record):
            feed = self._feeds.get(self._folder / sweep.best.folder)
            if feed and (feed.folder / RECORD_FILE).exists():
                feed.record.blind_test, feed.has_news = record.blind_test, True
        self._send(self._feeds.values(), turn=0)
        for feed in list(self._open):
            self._close(feed)

    def _look(self) -> None:
        trials = self._folder / "trials"
        is_sweep = trials.exists() or (self._folder / SWEEP_FILE).exists()
        for folder in sorted(trials.glob("*/")) if is_sweep else [self._folder]:
            self._feeds.setdefault(folder, Feed(folder)).look()

    def _send(self, feeds: Iterable[Feed], turn: float) -> None:
        waiting = [feed for feed in feeds if feed.has_news]
        # Those that have stopped come before those that would hold the tracker for a turn.
        for feed in sorted(waiting, key=lambda feed: (feed not in self._open, feed.running)):
            if feed not in self._open:
                if len(self._open) >= self._tracker.most_open:
                    oldest, (_, since) = next(iter(self._open.items()))
                    if oldest.running and time.monotonic() - since < turn:
                        continue
                    self._close(oldest)
                self._open[feed] = self._tracker.open(feed), time.monotonic()
                feed.rewind()
            run, _ = self._open[feed]
            for count, (step, values) in enumerate(feed.news()):
                run.log(step, values)
                if count % LINES_BETWEEN_SIGNS == 0:
                    self._tell("progress", "")

    def _close(self, feed: Feed) -> None:
        run, _ = self._open.pop(feed)
        run.log(*feed.summary())
        run.close()
        self._tell("progress", "")


def _make_tracker(name: str, settings: TrackingSection, folder: Path, tell: Tell) -> Tracker:
    if name == "SwanLab":
        from orchestrator.tracking.swanlab_runs import SwanLab

        return SwanLab(settings, folder, tell)
    from orchestrator.tracking.tensorboard_runs import TensorBoard

    return TensorBoard(folder, tell)


def _watch_driver(ending: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 64):
        ending.set()
    ending.set()
    time.sleep(ORPHAN_SECONDS)
    os._exit(1)


def main(name: str, folder: Path, settings: TrackingSection) -> int:
    # The driver's pipe is for our lines alone; what the libraries print goes nowhere.
    to_driver = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    told = set()

    def tell(kind: str, text: str) -> None:
        if not text or text not in told:
            told.add(text)
            with suppress(BrokenPipeError):
                os.write(to_driver, f"{json.dumps([kind, text])}\n".encode())

    ending = threading.Event()
    threading.Thread(target=_watch_driver, args=(ending,), daemon=True).start()
    try:
        mirror = Mirror(_make_tracker(name, settings, folder, tell), folder, tell)
        while not ending.is_set():
            mirror.catch_up()
            ending.wait(POLL_SECONDS)
        mirror.finish()
    except Exception as error:
        tell("warning", f"{name} has stopped: {type(error).__name__}: {first_line(error)}")
        return 1
    return 0


if __name__ == "__main__":
    # At once: a tracker's own threads may never end.
    os._exit(main(sys.argv[1], Path(sys.argv[2]), TrackingSection.model_validate_json(sys.argv[3])))
