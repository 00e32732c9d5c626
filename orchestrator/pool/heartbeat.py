"""Finds a rank that hangs, and names it. Without this, the others wait half an hour in a collective."""

import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass

from trainers.job import ModelSpec
from trainers.storage.downloading import download_mark, reading_mark

HEARTBEAT_SECONDS = 2
# While it loads, a rank may wait this many times longer, for a compiler or for NCCL to start.
LOADING_PATIENCE = 6


@dataclass(frozen=True)
class Heartbeat:
    place: int
    """A hash of where the rank's training thread stands; while it downloads, of how far it has got."""
    collectives: int
    """How many it has entered."""
    stack: str
    downloading: bool = False
    reading: int = 0
    """Changes as it reads files, which it may do for long in one place."""


def take_heartbeat(thread: int, *, excused: bool, downloading: ModelSpec | None) -> Heartbeat:
    """An excused thread counts as moving: it waits for something that has a time limit of its own."""
    frames = list(traceback.walk_stack(sys._current_frames()[thread]))
    places = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames]
    stack = "\n".join(f"  {file}:{line} in {name}" for file, line, name in places)
    # A thread that polls a lock moves without getting anywhere, and one that receives stands still.
    place = download_mark(downloading) if downloading else hash(stack)
    place = time.monotonic_ns() if excused else place
    return Heartbeat(place, _collectives(), stack, downloading is not None, reading_mark())


def _collectives() -> int:
    """torch has no public count."""
    from torch.distributed.distributed_c10d import _world

    return sum(_count(group) for group in list(_world.pg_map))


def _count(group: object) -> int:
    try:
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except RuntimeError:  # A backend that keeps none.
        return 0


class Watchdog:
    """A rank is frozen if its heartbeat stops. A group is stuck if no rank's thread moves."""

    def __init__(self, ranks: int, limit: float, now: float) -> None:
        self._limit = limit
        self._heard = dict.fromkeys(range(ranks), now)
        self._beats: dict[int, Heartbeat] = {}
        self.moved: float | None = None
        """When the group last moved. None while standing still is in order: between jobs."""
        self.loading = False

    def hear(self, rank: int, beat: Heartbeat, now: float) -> None:
        last = self._beats.get(rank, beat)
        moved = (last.place, last.collectives) != (beat.place, beat.collectives)
        read = self.loading and not self._downloaders and last.reading != beat.reading
        if self.moved is not None and (moved or read):
            self.moved = now
        self._heard[rank], self._beats[rank] = now, beat

    @property
    def _downloaders(self) -> list[int]:
        return sorted(rank for rank, beat in self._beats.items() if beat.downloading)

    @property
    def patience(self) -> float:
        """The seconds for which the group may stand still just now."""
        return self._limit * (LOADING_PATIENCE if self.loading and not self._downloaders else 1)

    def verdict(self, now: float) -> tuple[list[int], str] | None:
        """The ranks at fault, and what they do."""
        stuck = self.moved is not None and now - self.moved > self.patience
        # The others fall still a moment before a frozen rank's silence reaches the limit.
        limit = self._limit / 2 if stuck else self._limit
        if silent := [rank for rank, heard in self._heard.items() if now - heard > limit]:
            return silent, "has been frozen"
        if not stuck:
            return None
        if self._downloaders:
            return self._downloaders, "has downloaded none of the model"
        fewest = min(beat.collectives for beat in self._beats.values())
        behind = [rank for rank, beat in self._beats.items() if beat.collectives == fewest]
        places = Counter(self._beats[rank].place for rank in behind)
        rarest = min(places.values())
        return sorted(r for r in behind if places[self._beats[r].place] == rarest), "has hung"

    def stacks(self) -> str:
        return "\n".join(
            f"Rank {rank}, after {beat.collectives} collectives, innermost first:\n{beat.stack}"
            for rank, beat in sorted(self._beats.items())
        )
