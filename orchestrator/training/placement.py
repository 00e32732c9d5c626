"""Fits a run to the cluster: chooses its layout, checks its memory, and starts its workers."""

from dataclasses import replace

from orchestrator import events
from orchestrator.errors import InputError
from orchestrator.evaluation.evaluator import Evaluator
from orchestrator.planning.advice.fitting import best_runnable, refuse_what_cannot_fit
from orchestrator.planning.checks import check_layout, elastic_layouts, with_workers
from orchestrator.planning.hardware import Hardware
from orchestrator.planning.layout import Layout
from orchestrator.planning.parallel_keys import flow_style
from orchestrator.planning.plan import Plan, make_plan
from orchestrator.pool.protocol import WorkerPool
from orchestrator.runs.record import Record
from orchestrator.training.inputs import Inputs


def known_hardware(pool: WorkerPool) -> Hardware:
    """Where the cluster does not name its cards, one worker is started to tell their memory."""
    surveyed = pool.survey()
    if surveyed and surveyed.memory_gib is not None:
        return surveyed
    pool.start(Layout(1))
    seen = pool.hardware
    return replace(surveyed, memory_gib=seen.memory_gib, on_gpu=seen.on_gpu) if surveyed else seen


def with_chosen_layout(inputs: Inputs, pool: WorkerPool) -> Inputs:
    """Settles `parallel: auto`, which needs the cluster."""
    if inputs.config.parallel.engine != "auto":
        return inputs
    config = best_runnable(
        inputs.config, inputs.shape, known_hardware(pool), inputs.data.longest, inputs.cost_of_cut
    )
    events.say(f"Chose parallel: {flow_style(config)}")
    layout, _ = check_layout(config, inputs.model, inputs.shape)
    return replace(inputs, config=config, layout=layout)


def place_workers(
    pool: WorkerPool, inputs: Inputs, evaluator: Evaluator | None, record: Record
) -> Plan:
    """Memory is checked before a GPU is held if the cluster names its cards, and again after."""
    config = inputs.config

    def checked_plan(workers: int, hardware: Hardware) -> Plan:
        plan = make_plan(with_workers(config, workers), inputs.shape, hardware, inputs.data.longest)
        refuse_what_cannot_fit(plan, inputs.cost_of_cut)
        if evaluator:
            evaluator.check_memory(hardware)
        return plan

    if surveyed := pool.survey():
        checked_plan(config.parallel.workers, surveyed)
    if evaluator and (workers := config.blind_test.workers):
        try:
            pool.check(Layout(workers))
        except InputError as error:
            raise InputError(str(error).replace("parallel.workers", "blind_test.workers")) from None
    larger = elastic_layouts(config, inputs.shape)
    if (most := (larger or [inputs.layout])[-1].world) < (config.parallel.max_workers or 0):
        events.warn(
            f"The run grows to {most} workers at most: the layout and train.global_batch allow no more."
        )
    pool.start(inputs.layout, *larger)
    record.note_workers(pool.workers)
    hardware = replace(pool.hardware, per_node=surveyed.per_node) if surveyed else pool.hardware
    return checked_plan(len(pool.workers), hardware)
