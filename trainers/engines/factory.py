"""The engine that a job names."""

import torch

from trainers.distributed.ranks import Ranks
from trainers.engines.base import Engine
from trainers.job import EngineSpec


def create_engine(spec: EngineSpec, ranks: Ranks, dtype: torch.dtype, *, full: bool) -> Engine:
    # Imported late: each is slow to import, and DeepSpeed is optional.
    if spec.name == "deepspeed":
        from trainers.engines.deepspeed import DeepSpeedEngine

        return DeepSpeedEngine(spec, ranks, dtype, full=full)
    if spec.name == "fsdp":
        from trainers.engines.fsdp import FsdpEngine

        return FsdpEngine(spec, ranks, dtype, full=full)
    if spec.name == "pipeline":
        from trainers.engines.pipeline import PipelineEngine

        return PipelineEngine(spec, ranks, dtype, full=full)
    if spec.name == "ddp":
        from trainers.engines.ddp import DdpEngine

        return DdpEngine(spec, ranks, dtype, full=full)
    raise NotImplementedError(f"The engine {spec.name} has no line in {__name__}.")
