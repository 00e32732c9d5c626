"""What `train` does with a plan: it settles `parallel: auto`, and refuses what cannot fit."""

from dataclasses import replace
from functools import partial

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.planning.advice.idle import idle_advice
from orchestrator.planning.advice.length import Cost, length_advice
from orchestrator.planning.advice.proposals import Proposal, Search, fewest_first
from orchestrator.planning.hardware import GIB, Hardware
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.planning.shape import ModelShape


def best_runnable(
    config: Config, shape: ModelShape, hardware: Hardware, length: int, cost: Cost | None = None
) -> Config:
    """What `parallel: auto` means in `train`."""
    sizes = fewest_first(config, hardware) if hardware.on_gpu else [config.parallel.workers]
    search = Search(config, shape, hardware, length, sizes)
    if layouts := search.layouts():
        return layouts[0].work.config
    shorter = length_advice(length, lambda n: replace(search, length=n).layouts(), cost)
    raise InputError(
        "parallel: no layout that the installed software can run fits this cluster. "
        f"{shorter}{_listed(search.proposals()) or '`raysft plan` shows what is needed.'}"
    )


def shorter_rows(plan: Plan, cost: Cost | None = None) -> str:
    """Advice for a plan that does not fit; empty if no length would."""
    with_length = partial(make_plan, plan.work.config, plan.work.shape, plan.hardware)
    return length_advice(plan.work.length, lambda length: with_length(length).fits, cost)


def refuse_what_cannot_fit(plan: Plan, cost: Cost | None = None) -> None:
    """Within the estimate's error, and on CPU, where memory is shared, it only warns."""
    work, hardware = plan.work, plan.hardware
    if hardware.on_gpu and (idle := idle_advice(plan)):
        events.warn(idle)
    if plan.fits is not False:
        return
    needed, there = plan.peak_bytes / GIB, hardware.memory_gib
    problem = f"This needs about {needed:.1f} GiB on each worker, and one has {there:.1f}."
    shorter = shorter_rows(plan, cost)
    if not (plan.surely_too_large and work.config.parallel.check_memory):
        events.warn(f"{problem} It may run out of memory. {shorter}".strip())
        return
    sizes = fewest_first(work.config, replace(hardware, most_workers=None))
    others = Search(work.config, work.shape, hardware, work.length, sizes).proposals()
    raise InputError(
        f"parallel: {problem} {shorter}Set parallel.check_memory=false to try anyway. "
        f"{_listed(others)}".strip()
    )


def _listed(proposals: list[Proposal]) -> str:
    lines = "".join(f"\n  {p}{' (changes the result)' * p.changes_result}" for p in proposals)
    return lines and f"These fit:{lines}"
