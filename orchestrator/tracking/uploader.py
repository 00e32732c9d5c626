"""Keeps one tracker level with a run's folder, or with a sweep's."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from orchestrator import events
from orchestrator.runs.names import RECORD_FILE, SWEEP_FILE
from orchestrator.runs.record import Record
from orchestrator.runs.sweep import SweepRecord
from orchestrator.tracking.feed import Feed
from orchestrator.tracking.trackers.base import Log, Tracker

# With room for one run only, trials that train side by side take turns of this length.
TURN_SECONDS = 60.0
LINES_BETWEEN_HEARTBEATS = 1000


class Heartbeat:
    """The event by which the driver knows that a tracker is still taking lines."""


class _OpenRun(NamedTuple):
    log: Log
    close: Callable[[], None]
    since: float


class Uploader:
    def __init__(self, tracker: Tracker) -> None:
        self._tracker, self._folder = tracker, tracker.folder
        self._feeds: dict[Path, Feed] = {}
        self._open: dict[Feed, _OpenRun] = {}

    def catch_up(self) -> None:
        self._look()
        self._send(filter(self._tracker.takes_now, self._feeds.values()), TURN_SECONDS)

    def finish(self) -> None:
        self._look()
        sweep = SweepRecord.read(self._folder / SWEEP_FILE)
        record = Record.read(self._folder / RECORD_FILE)
        if sweep and sweep.best and record and record.blind_test and sweep.best.owns(record):
            winner = self._feeds.get(self._folder / sweep.best.folder)
            if winner:
                winner.record.blind_test, winner.has_news = record.blind_test, True
        self._send(self._feeds.values(), turn=0)
        for feed in list(self._open):
            self._close(feed)

    def _look(self) -> None:
        trials = self._folder / "trials"
        is_sweep = trials.exists() or (self._folder / SWEEP_FILE).exists()
        for folder in sorted(trials.glob("*/")) if is_sweep else [self._folder]:
            (feed := self._feeds.get(folder) or Feed(folder)).look()
            if feed.has_news:
                self._feeds[folder] = feed

    def _send(self, feeds: Iterable[Feed], turn: float) -> None:
        waiting = [feed for feed in feeds if feed.has_news]
        # Those that have stopped come before those that would hold the tracker for a turn.
        for feed in sorted(waiting, key=lambda feed: (feed not in self._open, feed.running)):
            if feed not in self._open:
                if len(self._open) >= self._tracker.most_open:
                    oldest, run = next(iter(self._open.items()))
                    if oldest.running and time.monotonic() - run.since < turn:
                        continue
                    self._close(oldest)
                log = (stack := ExitStack()).enter_context(self._tracker.open(feed))
                self._open[feed] = _OpenRun(log, stack.close, time.monotonic())
                feed.rewind()
            for count, (step, values) in enumerate(feed.news()):
                self._open[feed].log(step, values)
                if count % LINES_BETWEEN_HEARTBEATS == 0:
                    events.emit(Heartbeat())
        self._tracker.flush()

    def _close(self, feed: Feed) -> None:
        run = self._open.pop(feed)
        step, values = feed.summary()
        if values:
            run.log(step, values)
        run.close()
        events.emit(Heartbeat())
