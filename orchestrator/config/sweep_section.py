"""The `sweep` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from orchestrator.config.values import (
    AutoCount,
    Count,
    Minutes,
    Name,
    Number,
    Positive,
    Section,
    Whole,
)
from orchestrator.config.yaml_text import typed

MOST_TRIALS = 1000
RANGES = ("loguniform", "uniform", "randint")
Dimension = list[Any] | dict[str, list[Any]]


def _space(value: Any) -> Any:
    if not isinstance(value, dict) or not (space := _by_dotted_key(typed(value), "")):
        raise ValueError("should give dotted keys their values, as in {lora.rank: [4, 8]}")
    return space


def _by_dotted_key(tree: dict[str, Any], prefix: str) -> dict[str, Dimension]:
    """Overrides arrive nested. They come last, so they win."""
    space: dict[str, Any] = {}
    for name, value in tree.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and any(kind in value for kind in RANGES):
            space[key] = _range(key, value)
        elif isinstance(value, dict):
            space |= _by_dotted_key(value, f"{key}.")
        elif value is None or (isinstance(value, list) and value):
            space[key] = value
        else:
            raise ValueError(f"should give {key} a list of values, or a range: {', '.join(RANGES)}")
    return {key: value for key, value in space.items() if prefix or value is not None}


def _range(key: str, value: dict[str, Any]) -> Dimension:
    kind = next(kind for kind in RANGES if kind in value)
    bound = Whole if kind == "randint" else Positive if kind == "loguniform" else Number
    try:
        pair: TypeAdapter[tuple[float, float]] = TypeAdapter(tuple[bound, bound])  # type: ignore[valid-type]
        low, high = pair.validate_python(value[kind])
    except ValidationError:
        low = high = 0
    if len(value) > 1 or not low < high:
        numbers = {"randint": "whole ", "loguniform": "positive "}.get(kind, "")
        raise ValueError(
            f"should give {key} {{{kind}: [LOW, HIGH]}}: two {numbers}numbers, the lower first"
        )
    return {kind: [low, high]}


class SweepSection(Section):
    space: Annotated[dict[str, Dimension], BeforeValidator(_space)] | None = None
    """The values to try for each dotted key: a list, or a range such as `{loguniform: [LOW, HIGH]}`,
    `uniform` or `randint`. A range includes both bounds. Without it, raysft [searches the learning rate
    and the rank](sweeps.md#the-default-search) by itself."""
    search: Literal["auto", "grid", "random", "optuna"] = "auto"
    """`auto` is a grid search if `space` holds only lists, and otherwise a random search."""
    trials: Annotated[Count, Field(le=MOST_TRIALS)] | None = None
    """The number of trials, at most 1,000. The default is the whole grid, or 12 for ranges. If the
    grid is larger, the trials are drawn from it. For the default search, it is an upper limit."""
    minutes: Minutes | None = None
    """A time limit. After it, the trials stop at their next step, and the best one so far wins."""
    alpha_per_rank: Positive | None = None
    """Sets each trial's `lora.alpha` to this times its rank."""
    prune: bool = True
    """Stop the worse trials at each rung, which is a step at which trials are compared."""
    scheduler: Literal["halving", "asha"] = "halving"
    """`halving` pauses all trials at a rung before it chooses among them. `asha` never waits, and prunes less."""
    reduction: Annotated[Whole, Field(ge=2, le=16)] = 3
    """One trial in this many continues past each rung."""
    first_rung: Count | None = None
    """No trial is pruned before this step, nor during its warm-up."""
    concurrent: AutoCount = None
    """The most trials that run at once. By default, there are as many worker groups as the GPUs hold, or one
    for each node on CPU."""
    together: AutoCount = None
    """The most trials that [share a pass](sweeps.md#sharing-a-pass) over the base. The default is as many as
    fit and help, up to 8."""
    rank_by: Name | None = None
    """A [metric](sweeps.md#ranking-by-answers), such as `chrf`, `judge` or `scorer.score`, that chooses the
    winner among the finalists. By default the validation loss does."""
    finalists: Annotated[Count, Field(ge=2)] = 3
    """How many of the trials that trained to their end `rank_by` compares, lowest validation loss first."""
