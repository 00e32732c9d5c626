"""The points of a search space, and the config of each. Imports nothing heavy."""

import json
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

from orchestrator.config.keys import takes_whole_numbers
from orchestrator.config.loading import load
from orchestrator.config.schema import Config
from orchestrator.config.sweep_section import MOST_TRIALS, Dimension, SweepSection
from orchestrator.errors import InputError

Params = dict[str, Any]
DEFAULT_TRIALS, DIGITS = 12, 3
# A value within this share of a range's end is at its edge.
EDGE = 0.1
UNSWEPT = ("name", "output", "sweep", "tracking", "blind_test", "data.test", "data.validation")


class Space:
    """Making one checks every value that it lists, and both ends of every range."""

    def __init__(self, config: Config) -> None:
        if config.sweep is None:
            raise InputError(
                "sweep.space is required, as in `sweep: {space: {train.lr: [1e-4, 3e-4, 1e-3]}}`."
            )
        self.settings: SweepSection = config.sweep
        self.config, self.dimensions = config, config.sweep.space
        lists = [values for values in self.dimensions.values() if isinstance(values, list)]
        only_lists = len(lists) == len(self.dimensions)
        self._grid_size = math.prod(map(len, lists)) if only_lists else None
        automatic = "grid" if only_lists else "random"
        self.search = automatic if self.settings.search == "auto" else self.settings.search
        wanted = (
            self.settings.trials or (self.search == "grid" and self._grid_size) or DEFAULT_TRIALS
        )
        self.size: int = min(wanted, self._grid_size or wanted)
        self.corners: list[Params] = []
        """For each of those values, a point that has it."""
        self._check()

    def _check(self) -> None:
        if self.search == "grid" and self._grid_size is None:
            raise InputError(
                "sweep.search: a grid needs a list for every key. Choose random or optuna."
            )
        if self.size > MOST_TRIALS:
            raise InputError(
                f"sweep.space: a grid of {self.size:,} points is over the limit of {MOST_TRIALS:,}. "
                "Draw some of them with sweep.trials."
            )
        if self.settings.alpha_per_rank and (
            "lora.alpha" in self.dimensions or not self.config.lora
        ):
            raise InputError(
                "sweep.alpha_per_rank needs a `lora` section whose alpha is not swept."
            )
        first = {key: _extremes(dimension)[0] for key, dimension in self.dimensions.items()}
        for key, dimension in self.dimensions.items():
            if f"{key}.".startswith(tuple(f"{root}." for root in UNSWEPT)):
                raise InputError(f"sweep.space: {key} is the same for all trials. Remove it there.")
            if key.startswith("lora.") and self.config.lora is None:
                raise InputError(f"sweep.space: {key} needs a `lora` section, and lora is null.")
            values = _extremes(dimension)
            if len({json.dumps(value, sort_keys=True) for value in values}) < len(values):
                raise InputError(f"sweep.space: {key} lists a value twice. Keep one.")
            for corner in ({**first, key: value} for value in values):
                if corner not in self.corners:
                    self.config_of(corner)
                    self.corners.append(corner)

    def config_of(self, params: Params) -> Config:
        try:
            config = load(self.config, {"sweep": None, **params})
            if self.settings.alpha_per_rank and config.lora:
                config = load(
                    config, {"lora.alpha": self.settings.alpha_per_rank * config.lora.rank}
                )
        except InputError as error:
            problem = str(error).removeprefix("override: ").removeprefix("config: ")
            raise InputError(f"sweep.space, at {described(params)}: {problem}") from None
        return config

    def points(self) -> Iterator[Params]:
        """Those that are known from the start: none for Optuna."""
        chance = random.Random(self.config.seed)
        if self.search == "optuna":
            return
        if self._grid_size is None:
            for _ in range(self.size):
                yield {
                    key: _draw(key, dimension, chance) for key, dimension in self.dimensions.items()
                }
            return
        chosen: set[int] = set()
        while len(chosen) < self.size:
            chosen.add(chance.randrange(self._grid_size))
        for index in sorted(chosen):
            point = {}
            for key, values in reversed(self.dimensions.items()):
                index, place = divmod(index, len(values))
                point[key] = list(values)[place]
            yield dict(reversed(point.items()))

    def hints(self, best: Params) -> list[str]:
        hints = []
        for key, dimension in self.dimensions.items():
            place = None if key == "seed" else _place(best[key], dimension)
            if place is not None and not EDGE < place < 1 - EDGE:
                end, beyond = ("low", "lower") if place <= EDGE else ("high", "higher")
                hints.append(
                    f"The best {key}, {shown(best[key])}, is at the {end} end of its range. "
                    f"A {beyond} one may do better."
                )
        return hints


def shown(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def described(params: Params) -> str:
    return " ".join(f"{key}={shown(value)}" for key, value in params.items())


def rounded(key: str, value: float, bounds: Sequence[float]) -> float:
    """Short enough to read, and to type again. A narrow range keeps its digits."""
    low, high = bounds
    if takes_whole_numbers(key) or (key == "train.warmup" and value >= 1):
        return round(value)
    digits = DIGITS + max(0, math.floor(math.log10(max(abs(low), abs(high)) / (high - low))))
    return min(max(float(f"{value:.{digits}g}"), low), high)


def _extremes(dimension: Dimension) -> list[Any]:
    return dimension if isinstance(dimension, list) else next(iter(dimension.values()))


def _draw(key: str, dimension: Dimension, chance: random.Random) -> Any:
    if isinstance(dimension, list):
        return chance.choice(dimension)
    ((kind, bounds),) = dimension.items()
    if kind == "randint":
        return chance.randint(*bounds)
    if kind == "uniform":
        return rounded(key, chance.uniform(*bounds), bounds)
    return rounded(key, math.exp(chance.uniform(*map(math.log, bounds))), bounds)


def _place(value: Any, dimension: Dimension) -> float | None:
    """From 0 at the lowest value to 1 at the highest; None where there is no order to go on in."""
    values = _extremes(dimension)
    if len(values) < 2 or not all(type(other) in (int, float) for other in values) or value == 0:
        return None
    if isinstance(dimension, list):
        return 0 if value == min(values) else 1 if value == max(values) else 0.5
    low, high, here = (math.log(x) if "loguniform" in dimension else x for x in (*values, value))
    return float((here - low) / (high - low))
