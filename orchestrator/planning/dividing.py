"""The sizes that an axis of a layout may have."""

from orchestrator.errors import InputError


def divisors(*counts: int) -> list[int]:
    return [n for n in range(1, min(*counts, 512) + 1) if not any(count % n for count in counts)]


def indivisible(key: str, size: int, what: str, *counts: int) -> InputError:
    choices = ", ".join(map(str, divisors(*counts)))
    return InputError(f"{key}: {size} does not divide the model's {what}. Use one of {choices}.")
