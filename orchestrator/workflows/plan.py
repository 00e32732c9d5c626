"""`raysft plan`. It needs the model's config.json, and no weights."""

import math
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.data.preparation import prepare_training
from orchestrator.data.readers.sources import named_files
from orchestrator.data.tokens.splits import Split
from orchestrator.errors import InputError
from orchestrator.models.model import Model
from orchestrator.planning.adapter import lora_spec
from orchestrator.planning.advice.fitting import shorter_rows
from orchestrator.planning.advice.idle import idle_advice, no_rows_for
from orchestrator.planning.advice.length import cost_of_cut
from orchestrator.planning.advice.proposals import Proposal, Search, all_busy_first, fewest_first
from orchestrator.planning.checks import check_layout, check_nodes
from orchestrator.planning.cluster_file import hardware_of, read_cluster_file
from orchestrator.planning.estimates.speed import Speed, Volume, card_of, speed_of
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.parallel_keys import flow_style, layout_keys, with_layout
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.planning.quantized_files import check_quantized_files
from orchestrator.planning.shape import shape_of
from orchestrator.training.jobs import total_steps
from orchestrator.training.starting import open_start

ASSUMED_LENGTH, ASSUMED_ROWS = 2048, 10_000
# With a length given, the data only makes the hours better, which is not worth a long wait.
MOST_BYTES_FOR_HOURS = 20 * 2**20
Splits = tuple[Split, ...]


@dataclass(frozen=True)
class Planned:
    plan: Plan
    proposals: list[Proposal]
    volume: Volume
    warnings: list[str]
    advice: list[str]
    """The length, and the number of GPUs, that would fit where these do not."""

    def speed(self, plan: Plan) -> Speed:
        return speed_of(plan.work, plan.hardware, self.volume)

    def summary(self) -> dict[str, Any]:
        proposals = [
            {
                **self._described(proposal.plan),
                "remedy": proposal.remedy,
                "overrides": [f"{key}={value}" for key, value in proposal.overrides.items()],
                "changes_result": proposal.changes_result,
            }
            for proposal in self.proposals
        ]
        return {
            **self._described(self.plan),
            "estimated_for": {"card": card_of(self.plan.hardware).name, **asdict(self.volume)},
            "proposals": proposals,
            "advice": self.advice,
            "warnings": self.warnings,
        }

    def _described(self, plan: Plan) -> dict[str, Any]:
        speed = asdict(self.speed(plan))
        return {
            "parallel": layout_keys(plan.work.config),
            **plan.summary(),
            **{f"estimated_{name}": float(f"{value:.3g}") for name, value in speed.items()},
            "idle": idle_advice(plan),
        }


def describe_hardware(
    cluster: Path | None, gpu_memory: float | None, gpus_per_node: int | None
) -> Hardware:
    hardware = Hardware() if cluster is None else hardware_of(read_cluster_file(cluster))
    if hardware is None:
        raise InputError(
            f"{cluster}: no node type lists a GPU in its resources. Use --gpu-memory and --gpus-per-node."
        )
    if gpu_memory is not None and not 0 < gpu_memory < 10**4:
        raise InputError("--gpu-memory: give one GPU's memory in GiB, such as 80.")
    return replace(
        hardware,
        memory_gib=gpu_memory or hardware.memory_gib,
        per_node=gpus_per_node or hardware.per_node,
    )


def plan_config(config: Config, hardware: Hardware, gpus: int | None = None) -> Planned:
    """With `gpus`, the config's own layout gives way to the best one for that many."""
    automatic = gpus is not None or config.parallel.engine == "auto"
    _check_choice(hardware, gpus, automatic=automatic)
    with events.gathering_warnings() as warnings:
        opened = open_start(config)
        config, model = opened.config, opened.model
        check_quantized_files(config, model)
        shape = shape_of(model.skeleton, lora_spec(config, model))
        splits = _measured(config, model)
        sizes = all_busy_first(config, gpus) if gpus else fewest_first(config, hardware)
        search = Search(config, shape, hardware, _length(config, model, splits), sizes)
        plan = _checked_plan(_chosen(search) if automatic else config, model, search)
        _warn_of_use(plan, gpus)
    proposals = search.proposals() if automatic or plan.fits is False else []
    advice = _advice(plan, search, proposals, splits) if plan.fits is False else []
    return Planned(plan, proposals, _volume(config, splits, search.length), warnings, advice)


def _check_choice(hardware: Hardware, gpus: int | None, *, automatic: bool) -> None:
    if gpus is not None and not 1 <= gpus <= 4096:
        raise InputError("--gpus: give the number of GPUs that you have, from 1 to 4096.")
    if automatic and hardware.memory_gib is None:
        raise InputError(
            f"{'--gpus' if gpus else 'parallel: auto'} needs to know the GPUs' memory. "
            "Give --gpu-memory, or --cluster."
        )


def _chosen(search: Search) -> Config:
    """If nothing fits, the widest plain layout shows by how much."""
    if layouts := search.layouts():
        return layouts[0].work.config
    workers = search.sizes[-1]
    engine = "fsdp" if workers > 1 else "ddp"
    return with_layout(search.config, {"engine": engine, "workers": workers})


def _checked_plan(config: Config, model: Model, search: Search) -> Plan:
    """Software that is missing here only gets a warning, since the cluster may have it."""
    layout, missing = check_layout(config, model, search.shape, on_gpu=True)
    for lack in missing:
        events.warn(lack)
    check_nodes(layout, search.hardware.per_node)
    return make_plan(config, search.shape, search.hardware, search.length)


def _warn_of_use(plan: Plan, gpus: int | None) -> None:
    world, most = plan.work.layout.world, plan.hardware.most_workers
    if most is not None and world > most:
        events.warn(f"The cluster has at most {most} GPUs, and this takes {world}.")
    if gpus and world < gpus:
        batch = plan.work.config.train.global_batch
        events.warn(no_rows_for(gpus - batch, gpus, batch, gpus))
    elif idle := idle_advice(plan):
        events.warn(idle)
    if plan.fits and plan.blind_test.fits is False:
        events.warn("A blind test would not fit on as many workers. Raise blind_test.workers.")


def _advice(plan: Plan, search: Search, proposals: list[Proposal], splits: Splits) -> list[str]:
    cost = partial(cost_of_cut, splits, search.config.data.overlong) if splits else None
    return list(filter(None, [shorter_rows(plan, cost).strip(), _on_more_gpus(search, proposals)]))


def _on_more_gpus(search: Search, proposals: list[Proposal]) -> str:
    if any(proposal.remedy == "layout" for proposal in proposals):
        return ""
    sizes = fewest_first(search.config, replace(search.hardware, most_workers=None))
    if more := replace(search, sizes=[n for n in sizes if n > search.sizes[-1]]).layouts():
        work = more[0].work
        return f"As it is, it needs {work.layout.world} GPUs: parallel: {flow_style(work.config)}"
    return "" if proposals else "No layout that the installed software can run fits these cards."


def _measured(config: Config, model: Model) -> Splits:
    """The training and validation splits, if the data is here."""
    sources = config.data.with_defaults([*config.data.train, *(config.data.validation or ())])
    if all(source.path for source in sources):
        with suppress(InputError), events.muted():
            files = named_files("train", sources)
            small = sum(file.stat().st_size for file in files) <= MOST_BYTES_FOR_HOURS
            if small or not config.data.max_length:
                return prepare_training(config, model)
    return ()


def _length(config: Config, model: Model, splits: Splits) -> int:
    if config.data.max_length:
        return config.data.max_length
    if splits:
        return max(split.counts.longest for split in splits)
    assumed = min(ASSUMED_LENGTH, model.positions or ASSUMED_LENGTH)
    events.warn(
        f"The rows could not be measured here, so this is for rows of {assumed:,} tokens. "
        "`raysft data` gives the longest; plan for it with data.max_length=N."
    )
    return assumed


def _volume(config: Config, splits: Splits, length: int) -> Volume:
    rows = splits[0].counts.kept if splits else ASSUMED_ROWS
    mean = math.ceil(splits[0].counts.tokens / rows) if splits else length
    return Volume(total_steps(config.train, rows), mean, measured=bool(splits))
