"""Whether the global batch keeps every rank and pipeline stage busy, and which one would."""

import math

from orchestrator.planning.plan import Plan

MOST_IDLE_SHARE = 0.2


def idle_advice(plan: Plan) -> str | None:
    work, layout = plan.work, plan.work.layout
    batch, replicas = work.config.train.global_batch, layout.dense_dp
    if (bubble := plan.traffic.bubble) > MOST_IDLE_SHARE:
        waiting = (layout.pp - 1) / layout.interleave
        micro_batches = math.ceil(waiting * (1 / MOST_IDLE_SHARE - 1))
        enough = micro_batches * (work.config.train.micro_batch or 1) * replicas
        return (
            f"With {batch} rows in a step, the pipeline's stages are idle for {bubble:.0%} of it. "
            f"With train.global_batch={enough} that would be {MOST_IDLE_SHARE:.0%} at most."
        )
    enough = batch + -batch % replicas
    if batch < replicas:
        idle = (replicas - batch) * layout.world // replicas
        return no_rows_for(idle, layout.world, batch, enough)
    if 1 - batch / enough > MOST_IDLE_SHARE:
        return (
            f"{batch} rows do not divide among {replicas} GPUs, which are idle for "
            f"{1 - batch / enough:.0%} of a step. train.global_batch={enough} would keep them busy."
        )
    return None


def no_rows_for(idle: int, gpus: int, batch: int, enough: int) -> str:
    return (
        f"A step of {batch} rows leaves {idle} of {gpus} GPUs idle. "
        f"train.global_batch={enough} would give each a row."
    )
