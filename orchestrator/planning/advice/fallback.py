"""The micro-batch and recompute to take once a plan's own have run out of memory. Pure."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.planning.plan import Plan
from orchestrator.wording import recompute_in_words
from trainers.events import Activity
from trainers.job import MicroBatchLimit

# A choice that failed is tried again only where its estimate fills less than this share of what it
# filled then: on larger cards, say, or with the model shared among more of them.
ROOMIER = 0.9


@dataclass(frozen=True)
class Choice:
    micro_batch: int
    """In rows of the longest length."""
    filled: bool
    """Whether more rows than that, if they are short, may fill the same room."""
    recompute: bool
    kept_layers: int = field(default=0, kw_only=True)

    @classmethod
    def of(cls, plan: Plan) -> "Choice":
        work, filled = plan.work, plan.work.micro_batch.sequences is None
        return cls(work.rows, filled, work.recompute, kept_layers=work.kept_layers)

    def applied_to(self, plan: Plan) -> Plan:
        work = replace(plan.work, rows=self.micro_batch, recompute=self.recompute)
        return replace(plan, work=replace(work, kept_layers=self.kept_layers))

    def limit(self, plan: Plan) -> MicroBatchLimit:
        if self.filled:
            return self.applied_to(plan).work.micro_batch
        return MicroBatchLimit(sequences=self.micro_batch)

    def describe(self, plan: Plan) -> str:
        rows = f"{self.micro_batch} row{'s' * (self.micro_batch > 1)}"
        size = f"{self.limit(plan).tokens:,} tokens" if self.filled else rows
        return f"micro-batches of {size} and {recompute_in_words(self.recompute, self.kept_layers)}"


@dataclass(frozen=True)
class Shortfall(Choice):
    """A choice that ran out of memory. The record's `out_of_memory` lists these."""

    doing: Activity
    fullness: float | None
    """The share of a worker's memory that it was estimated to take."""

    @classmethod
    def met(cls, choice: Choice, plan: Plan, doing: Activity) -> "Shortfall":
        return cls(**vars(choice), doing=doing, fullness=choice.applied_to(plan).fullness)

    def holds_for(self, plan: Plan) -> bool:
        now = self.applied_to(plan).fullness
        return now is None or self.fullness is None or now >= ROOMIER * self.fullness

    def rules_out(self, other: Choice) -> bool:
        no_smaller = (other.micro_batch, other.filled) >= (self.micro_batch, self.filled)
        if self.doing == "validating":  # It keeps no activations, so recompute saves nothing.
            return no_smaller
        if self.recompute and not other.recompute and self.micro_batch == 1:
            return True
        return no_smaller and (other.recompute, -other.kept_layers) <= (
            self.recompute,
            -self.kept_layers,
        )


def choices(plan: Plan) -> Iterator[Choice]:
    """The plan's own, then ever slower ones. What the config sets is the same in all."""
    config, own = plan.work.config, Choice.of(plan)
    size_is_open = config.train.micro_batch is None
    recompute_is_open = (
        config.train.recompute is None and "recompute_granularity" not in config.parallel.megatron
    )
    yield own
    if own.kept_layers:
        yield (own := replace(own, kept_layers=0))
    while size_is_open and own.micro_batch > 1:
        yield (own := replace(own, micro_batch=own.micro_batch // 2))
    smallest = [own]
    if recompute_is_open and not own.recompute:
        smallest.append(replace(own, recompute=True))
        yield smallest[-1]
    if size_is_open and own.filled:  # Short rows, one at a time, leave most of a card idle.
        yield from (replace(choice, filled=False) for choice in smallest)


def next_choice(plan: Plan, shortfalls: Sequence[Shortfall]) -> Choice | None:
    """The fastest that may still fit, if any is left."""
    known = [shortfall for shortfall in shortfalls if shortfall.holds_for(plan)]
    return next((c for c in choices(plan) if not any(s.rules_out(c) for s in known)), None)


def starting_choice(plan: Plan, shortfalls: Sequence[Shortfall]) -> Choice:
    """If none is left, the smallest: the memory may have been another program's."""
    return next_choice(plan, shortfalls) or [*choices(plan)][-1]
