"""What `raysft plan` draws."""

from dataclasses import astuple
from itertools import groupby

from orchestrator.cli.terminal import Terminal
from orchestrator.planning.advice.idle import idle_advice
from orchestrator.planning.advice.proposals import Proposal
from orchestrator.planning.estimates.speed import SHARE_OF_PEAK, Speed, card_of
from orchestrator.planning.hardware import GIB
from orchestrator.planning.megatron.pipeline import format_stages
from orchestrator.planning.parallel_keys import flow_style
from orchestrator.planning.plan import Plan
from orchestrator.wording import amount, recompute_in_words
from orchestrator.workflows.plan import ASSUMED_ROWS, Planned

MOST_NODES = 8
MAPPED_AXES = ("pp", "tp", "cp", "dp", "ep", "etp")
AXIS_NAMES = {"tp": "tensor", "cp": "context", "pp": "pipeline", "ep": "expert", "dp": "data"}


def show_plan(planned: Planned, terminal: Terminal) -> None:
    plan = planned.plan
    work, layout, config = plan.work, plan.work.layout, plan.work.config
    terminal.say(f"{config.model.path}: {amount(work.shape.parameters)} parameters", "bold")
    terminal.say(f"parallel: {flow_style(config)}")
    if work.megatron:
        terminal.say(
            f"{layout.world} ranks = TP {layout.tp} x CP {layout.cp} x PP {layout.pp} x dense DP {layout.dense_dp}"
        )
        if work.shape.experts:
            spaces = " " * len(f"{layout.world} ranks")
            terminal.say(
                f"{spaces} = expert TP {layout.etp} x EP {layout.ep} x PP {layout.pp} "
                f"x expert DP {layout.expert_dp}"
            )
    terminal.say(
        f"A step of {config.train.global_batch} rows: micro-batch {work.rows} x accumulation "
        f"{work.micro_batches} x DP {layout.dense_dp}. Rows of {work.length:,} tokens, "
        f"{recompute_in_words(work.recompute, work.kept_layers)}."
    )
    if layout.pp > 1:
        terminal.say(
            f"Pipeline {format_stages(layout.stages)}: stages wait for {plan.traffic.bubble:.0%} of a step."
        )
    _show_rank_map(plan, terminal)
    _show_memory(plan, terminal)
    _show_verdicts(plan, terminal)
    if plan.fits is not False:
        terminal.say(f"Estimated: {_speed(planned.speed(plan))}.")
    others = [p for p in planned.proposals if p.plan.work.config != config]
    for changes, group in groupby(others, lambda proposal: proposal.changes_result):
        effect = "but change the result" if changes else "and keep the result"
        terminal.say(f"\nThese fit{' too' * bool(plan.fits)}, {effect}:", "bold")
        for proposal in group:
            _show_proposal(proposal, planned, terminal)
    for sentence in planned.advice:
        terminal.say(f"\n{sentence}")
    if others or plan.fits is not False:
        terminal.say(f"\n{_basis(planned)}", "dim")


def _show_proposal(proposal: Proposal, planned: Planned, terminal: Terminal) -> None:
    plan, workers = proposal.plan, proposal.plan.work.layout.world
    needs = [f"{workers} GPU{'s' * (workers > 1)} at {plan.peak_bytes / GIB:.1f} GiB"]
    if plan.tight:
        needs.append("little to spare")
    if proposal.remedy == "offload":
        needs.append(f"{plan.summary()['host_memory_gib']:.0f} GiB of host memory a node")
    if plan.traffic.rdma_matters:
        needs.append("RDMA")
    terminal.say(f"  {proposal}")
    terminal.say(f"      {', '.join(needs)}. Estimated: {_speed(planned.speed(plan))}.")
    if (idle := idle_advice(plan)) and idle not in planned.warnings:
        terminal.say(f"      {idle}")


def _speed(speed: Speed) -> str:
    rate, hours, gpu_hours = (f"{float(f'{value:.2g}'):,g}" for value in astuple(speed))
    return f"{rate} tokens/s, {hours} hours, {gpu_hours} GPU-hours"


def _basis(planned: Planned) -> str:
    volume = planned.volume
    assumed = not (volume.measured or planned.plan.work.config.train.steps)
    return (
        f"Times are rough estimates for {volume.steps:,} steps"
        f"{f' over an assumed {ASSUMED_ROWS:,} rows' * assumed}, with "
        f"{'a mean of ' * volume.measured}{volume.row_tokens:,} tokens a row, on the "
        f"{card_of(planned.plan.hardware).name} at {SHARE_OF_PEAK:.0%} of its peak."
    )


def _span(values: list[int]) -> str:
    return str(values[0]) if min(values) == max(values) else f"{min(values)}-{max(values)}"


def _show_rank_map(plan: Plan, terminal: Terminal) -> None:
    layout, nodes = plan.work.layout, plan.work.layout.nodes(plan.work.node_size)
    axes = [axis for axis in MAPPED_AXES if axis == "dp" or getattr(layout, axis) > 1]
    rows = []
    for node in range(min(MOST_NODES, nodes[-1] + 1)):
        ranks = [rank for rank in range(layout.world) if nodes[rank] == node]
        places = (_span([layout.coordinates(rank)[axis] for rank in ranks]) for axis in axes)
        rows.append([node, _span(ranks), *places])
    if nodes[-1] >= MOST_NODES:
        rows.append([f"... to {nodes[-1]}"])
    terminal.table(["node", "ranks", *(f"{a.upper()} index" for a in axes)], rows, compact=True)


def _show_memory(plan: Plan, terminal: Terminal) -> None:
    size, rows = plan.work.layout.world // len(plan.memories), []
    for stage, memory in enumerate(plan.memories):
        parts = (f"{part / GIB:.2f}" for part in (*memory.parts.values(), memory.total))
        rows.append([_span([stage * size, (stage + 1) * size - 1]), *parts])
    terminal.table(["GiB a rank", *plan.memories[0].parts, "total"], rows, compact=True)


def _show_verdicts(plan: Plan, terminal: Terminal) -> None:
    summary, capacity = plan.summary(), plan.hardware.memory_gib
    peak = f"{summary['memory_gib']:.1f} GiB on the fullest rank"
    if plan.fits is None:
        terminal.say(f"{peak}. Give --gpu-memory to see whether that fits.", "bold")
    else:
        usable = f"{(plan.hardware.usable_bytes or 0) / GIB:.1f} usable of {capacity:g}"
        terminal.say(
            f"{'Fits' if plan.fits else 'Does not fit'}: {peak}, with {usable}.",
            "bold green" if plan.fits else "bold red",
        )
    terminal.say(
        f"Host memory: {summary['host_memory_gib']:.1f} GiB a node, beside the libraries' own."
    )
    if plan.fits is not False:
        blind = plan.blind_test
        held = f"layers spread over {blind.ranks_per_copy} ranks"
        terminal.say(
            f"A blind test: {summary['blind_test_memory_gib']:.1f} GiB a rank, with "
            f"{held if blind.ranks_per_copy > 1 else 'the whole model on each'} and "
            f"{blind.batch} such prompt{'s' * (blind.batch > 1)} at once."
        )
    for axis, size in summary["cross_node_bytes"].items():
        terminal.say(
            f"Groups of {AXIS_NAMES[axis]} parallelism span nodes: {size / GIB:.2f} GiB leave a node each step."
        )
    if summary["cross_node"]:
        terminal.say(f"RDMA will {'matter' if summary['rdma_matters'] else 'gain little'}.", "bold")
    else:
        terminal.say("No group spans nodes, so the network does not matter.")
