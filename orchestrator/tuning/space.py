"""The points of a search space, and the config of each. Imports nothing heavy."""

import json
import math
import random
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from orchestrator.config.keys import takes_whole_numbers
from orchestrator.config.loading import load
from orchestrator.config.schema import Config
from orchestrator.config.sweep_section import MOST_TRIALS, Dimension, SweepSection
from orchestrator.errors import InputError

Params = dict[str, Any]
DEFAULT_TRIALS, FEWEST_BLIND_DRAWS, DIGITS = 12, 3, 3
# A value within this share of a range's end is at its edge.
EDGE = 0.1
UNSWEPT = (
    "name",
    "output",
    "sweep",
    "tracking",
    "blind_test",
    "data.test",
    "data.test_fraction",
    "data.validation",
    "model.adapter",
)

# Where the default search begins.
FIRST_RATES, FIRST_FULL_RATES, GENEROUS_RANK = [1e-4, 3e-4, 1e-3, 3e-3], [1e-5, 3e-5, 1e-4], 32


def first_points(config: Config) -> dict[str, Dimension]:
    rates = FIRST_RATES if config.lora else FIRST_FULL_RATES
    if config.train.objective == "dpo":
        rates = [float(f"{rate / 10:g}") for rate in rates]
    if config.lora is None or config.model.adapter:
        return {"train.lr": rates}
    return {"train.lr": rates, "lora.rank": [GENEROUS_RANK]}


class Space:
    """Making one checks every value that it lists, and both ends of every range."""

    def __init__(self, config: Config) -> None:
        self.settings = config.sweep or SweepSection()
        self.config = config.model_copy(update={"sweep": self.settings})
        self.dimensions = self.settings.space or first_points(config)
        lists = [values for values in self.dimensions.values() if isinstance(values, list)]
        only_lists = len(lists) == len(self.dimensions)
        self._grid_size = math.prod(map(len, lists)) if only_lists else None
        automatic = "grid" if only_lists else "random"
        automatic = automatic if self.settings.space else "default"
        self.search = automatic if self.settings.search == "auto" else self.settings.search
        wanted = (
            self.settings.trials or (self.search == "grid" and self._grid_size) or DEFAULT_TRIALS
        )
        self.size: int = min(wanted, self._grid_size or wanted)
        self.exhaustive = self.search == "default" or self.size == self._grid_size
        """Whether no point is left to chance."""
        self.corners: list[Params] = []
        """For each of those values, a point that has it."""
        self._check()

    def _check(self) -> None:
        if self.search != "default" and not self.settings.space:
            raise InputError(
                f"sweep.search: {self.search} needs a sweep.space, as in "
                "`{train.lr: [1e-4, 3e-4, 1e-3]}`. Remove the key for the default search."
            )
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

    @property
    def by_ranking(self) -> bool:
        """Whether trials are compared by the pairs that they rank wrong, since beta scales the loss."""
        return self.config.paired and "train.beta" in self.dimensions

    @property
    def blind_draws(self) -> int:
        """How many points may be drawn before any has a result. Optuna must learn as it goes."""
        return max(FEWEST_BLIND_DRAWS, self.size // 3) if self.search == "optuna" else MOST_TRIALS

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
        """Those that are known from the start: none for Optuna, nor for the default search."""
        chance = random.Random(self.config.seed)
        if self.search in ("optuna", "default"):
            return
        if self._grid_size is None:
            yield from islice(self.draws(), self.size)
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

    def draws(self) -> Iterator[Params]:
        """Random points without end, the same ones for the same seed."""
        chance = random.Random(self.config.seed)
        while True:
            yield {key: _draw(key, dimension, chance) for key, dimension in self.dimensions.items()}

    def outside(self, params: Params) -> list[str]:
        """The keys at which a point is not in the space."""
        if self.search == "default":
            return [key for key in params if key not in self.dimensions]
        return [key for key in params if not _holds(self.dimensions.get(key, []), params[key])]

    def hints(self, best: Params) -> list[str]:
        hints = []
        for key, dimension in (self.settings.space or {}).items():
            place = None if key == "seed" else _place(best[key], dimension)
            if place is not None and not EDGE < place < 1 - EDGE:
                end, beyond = ("low", "lower") if place <= EDGE else ("high", "higher")
                hints.append(
                    f"The best {key}, {shown(best[key])}, is at the {end} end of its range. "
                    f"A {beyond} one may do better: add it to sweep.space, and give the command again."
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


def _holds(dimension: Dimension, value: Any) -> bool:
    if isinstance(dimension, list):
        return value in dimension
    low, high = _extremes(dimension)
    return type(value) in (int, float) and low <= value <= high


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
