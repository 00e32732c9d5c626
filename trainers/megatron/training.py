"""Starts a training job on Megatron, in a process that is then fit for no other engine."""

import os

from trainers.distributed.ranks import Ranks
from trainers.events import Report, WorkerError
from trainers.job import TrainJob
from trainers.megatron.arguments import NEEDS_TRANSFORMER_ENGINE
from trainers.stepper import Stepper


def megatron_stepper(job: TrainJob, ranks: Ranks, report: Report) -> Stepper:
    """Megatron's libraries change PEFT and transformers as they are imported, so that happens late."""
    prepare_imports(on_gpu=ranks.device.type == "cuda")
    from trainers.megatron.stepper import MegatronStepper

    return MegatronStepper(job, ranks, report)


def prepare_imports(*, on_gpu: bool) -> None:
    os.environ.setdefault("LOG_LEVEL", "WARNING")
    # In any Ray worker, ms-swift takes itself for one of its own, and skips what isn't its group's.
    os.environ["RAY_SWIFT_GROUP"] = "default"
    if not on_gpu:
        from trainers.megatron import cpu

        cpu.install()
        return
    try:
        import transformer_engine.pytorch  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        raise WorkerError(f"{NEEDS_TRANSFORMER_ENGINE}. Here it does not load: {error}") from error
