"""Checks the options with which `chat` and `predict` draw their tokens."""

from orchestrator.errors import InputError
from trainers.job import Sampling

HOTTEST = 100


def checked_sampling(temperature: float, top_p: float, top_k: int | None, seed: int) -> Sampling:
    rules = {
        f"--temperature should be from 0 to {HOTTEST}.": 0 <= temperature <= HOTTEST,
        "--top-p should be above 0, and at most 1.": 0 < top_p <= 1,
        "--top-k should be at least 1.": top_k is None or top_k >= 1,
        f"--seed should be from 0 to {2**32 - 1}.": 0 <= seed < 2**32,
        "--top-p and --top-k do nothing at temperature 0. Give --temperature too.": bool(
            temperature
        )
        or (top_p == 1 and top_k is None),
    }
    for problem in (problem for problem, holds in rules.items() if not holds):
        raise InputError(problem)
    return Sampling(temperature, top_p, top_k, seed)
