"""Finds a rank that hangs, and names it. Without this, the others wait half an hour in a collective."""

import sys
import time
import traceback
from collections import Counter
from dataclasses import dataclass

PULSE_SECONDS = 2


@dataclass(frozen=True)
class Pulse:
    place: int
    """A hash of where the rank's training thread stands."""
    collectives: int
    """How many it has entered."""
    stack: str


def take_pulse(thread: int, *, excused: bool = False) -> Pulse:
    """An excused thread counts as moving: it waits for something that has a time limit of its own."""
    frames = list(traceback.walk_stack(sys._current_frames()[thread]))
    places = [(f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames]
    stack = "\n".join(f"  {file}:{line} in {name}" for file, line, name in places)
    return Pulse(time.monotonic_ns() if excused else hash(stack), _collectives(), stack)


def _collectives() -> int:
    """torch has no public count."""
    from torch.distributed.distributed_c10d import _world

    return sum(_count(group) for group in list(_world.pg_map))


def _count(group: object) -> int:
    try:
        return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined]
    except RuntimeError:  # A backend that keeps none.
        return 0


class HangWatch:
    """A rank is frozen if its pulse stops. A group is stuck if no rank's thread moves."""

    def __init__(self, ranks: int, limit: float, now: float) -> None:
        self._limit = limit
        self._heard = dict.fromkeys(range(ranks), now)
        self._pulses: dict[int, Pulse] = {}
        self._moved: float | None = None

    @property
    def expects_movement(self) -> bool:
        return self._moved is not None

    def expect_movement(self, now: float | None) -> None:
        """None while standing still is in order: between jobs, or while a model downloads."""
        self._moved = now

    def hear(self, rank: int, pulse: Pulse, now: float) -> None:
        if self._moved is not None and (self._pulses.get(rank) or pulse) != pulse:
            self._moved = now
        self._heard[rank], self._pulses[rank] = now, pulse

    def verdict(self, now: float) -> tuple[list[int], str] | None:
        """The ranks at fault, and what they do."""
        if silent := [rank for rank, heard in self._heard.items() if now - heard > self._limit]:
            return silent, "has been frozen"
        if self._moved is None or now - self._moved <= self._limit:
            return None
        # The others fall still a moment before a frozen rank's silence reaches the limit.
        if silent := [rank for rank, heard in self._heard.items() if now - heard > self._limit / 2]:
            return silent, "has been frozen"
        fewest = min(pulse.collectives for pulse in self._pulses.values())
        behind = [rank for rank, pulse in self._pulses.items() if pulse.collectives == fewest]
        places = Counter(self._pulses[rank].place for rank in behind)
        rarest = min(places.values())
        return sorted(r for r in behind if places[self._pulses[r].place] == rarest), "has hung"

    def stacks(self) -> str:
        return "\n".join(
            f"Rank {rank}, after {pulse.collectives} collectives, innermost first:\n{pulse.stack}"
            for rank, pulse in sorted(self._pulses.items())
        )
