"""The sizes that an axis of a layout may have."""

from orchestrator.errors import InputError
from orchestrator.planning.layout import Layout


def divisors(*counts: int) -> list[int]:
    return [n for n in range(1, min(*counts, 512) + 1) if not any(count % n for count in counts)]


def indivisible(key: str, size: int, what: str, *counts: int) -> InputError:
    choices = ", ".join(map(str, divisors(*counts)))
    return InputError(f"{key}: {size} does not divide the model's {what}. Use one of {choices}.")


def check_experts_divide(experts: int, ep: int) -> None:
    if experts % ep:
        raise indivisible("parallel.ep", ep, f"{experts} experts", experts)


def nearest_worlds(layout: Layout) -> str:
    """The numbers of workers that it allows, on either side of its own."""
    below = layout.world - layout.world % layout.replica
    return " or ".join(str(n) for n in (below, below + layout.replica) if n)
