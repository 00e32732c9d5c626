"""Runs jobs one after another on one rank, and keeps the frozen base between those that share it."""

import gc
import socket
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch

from trainers import out_of_memory
from trainers.distributed.ranks import Ranks
from trainers.engines.factory import create_engine
from trainers.engines.passes import Base
from trainers.engines.stepper import EngineStepper
from trainers.events import (
    Event,
    Loaded,
    Measured,
    Monitor,
    Outcome,
    PauseAsked,
    Report,
    Saved,
    WorkerError,
)
from trainers.faults import is_machine_fault
from trainers.generation.answering import answer_prompts
from trainers.job import AnswerJob, Job, LoraSpec, ModelSpec, SharedJob, TrainJob, members_of
from trainers.loop import Loop
from trainers.megatron.training import megatron_stepper
from trainers.modeling.adapter import read_spec
from trainers.modeling.loading import compute_dtype
from trainers.reference import Reference
from trainers.sharing.stepper import SharedStepper
from trainers.step_timer import StepTimer
from trainers.stepper import Stepper
from trainers.storage.model_files import folder_with_weights


class Worker:
    """After an exception the ranks are out of step, and the group must be replaced."""

    def __init__(self, ranks: Ranks, monitor: Monitor = lambda _label, _metrics: None) -> None:
        self._ranks, self._monitor = ranks, monitor
        self._base: Base | None = None
        self._loaded: object = None
        self._reference = Reference()
        self.downloading: ModelSpec | None = None
        """For the thread that watches this one."""

    def run(
        self,
        job: Job,
        report: Report,
        pause_asked: PauseAsked = lambda: False,
        on_saved: Callable[[Saved], None] | None = None,
    ) -> Outcome:
        """Only rank 0 calls `report`. If there is `on_saved`, every rank's checkpoints go there instead."""
        timer = StepTimer(self._ranks.device)
        report = partial(self._tell, job, timer, report, on_saved)
        for member in members_of(job):
            _check_reachable(member)
        self._ranks.wait_for_all()  # No rank loads a model unless all can go on.
        explained = partial(out_of_memory.explained, members_of(job)[0], self._ranks.device)
        with explained("loading the model"):
            # Closing is collective, and would hang after one rank's exception: so no `with`.
            if isinstance(job, AnswerJob):
                engine, cleanup = self.load(job, report).engine, ExitStack()
                with explained("answering"):
                    outcome = answer_prompts(job, engine, report, cleanup)
                cleanup.close()
                return outcome
            stepper = self._stepper_for(job, report, timer)
            jobs = job.members if isinstance(job, SharedJob) else (job,)
            if stepper.objective.needs_reference:
                with explained("validating"):
                    self._reference.provide(jobs, stepper, report)
            for own, trained in zip(jobs, stepper.members, strict=True):
                if own.from_checkpoint:
                    trained.restore(own.from_checkpoint)
            outcomes = Loop(jobs, stepper, report).run(pause_asked)
            stepper.close()
        return (
            Outcome("completed", members=tuple(outcomes))
            if isinstance(job, SharedJob)
            else outcomes[0]
        )

    def _stepper_for(self, job: TrainJob | SharedJob, report: Report, timer: StepTimer) -> Stepper:
        if isinstance(job, SharedJob):
            return SharedStepper(job.members, self.load(job.members[0], report), report, timer)
        if job.engine.megatron:
            here = replace(job, model=self._downloaded(job.model))
            return megatron_stepper(here, self._ranks, report)
        return EngineStepper(job, self.load(job, report), report, timer)

    def _tell(
        self,
        job: Job,
        timer: StepTimer,
        report: Report,
        on_saved: Callable[[Saved], None] | None,
        event: Event,
    ) -> None:
        member = members_of(job)[event.member or 0]
        if isinstance(event, Measured) and isinstance(member, TrainJob):
            self._monitor(member.label, event.metrics | timer.take())
        if on_saved and isinstance(event, Saved):
            on_saved(event)
        elif self._ranks.rank == 0:
            report(event)

    def load(self, job: TrainJob | AnswerJob, report: Report) -> Base:
        """The job's base, which is the last job's if that fits and was left frozen."""
        full = isinstance(job, TrainJob) and job.lora is None
        lora = _lora_of(job)
        unquantized = lora.saved_modules if lora and job.model.quantize else ()
        wanted = (job.model, job.engine, unquantized)
        if full or wanted != self._loaded:
            self._base = self._loaded = None
        gc.collect()  # The last job's optimizer, or its whole model, hangs in cycles of hooks.
        if self._ranks.device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        if self._base is None:
            model = self._downloaded(job.model)
            dtype = compute_dtype(job.model.dtype, self._ranks.device)
            engine = create_engine(job.engine, self._ranks, dtype, full=full)
            engine.load(model, unquantized)
            self._base, self._loaded = Base(engine), None if full else wanted
        self._ranks.wait_for_all()  # Another node's disk may be slower.
        report(Loaded())
        return self._base

    def _downloaded(self, model: ModelSpec) -> ModelSpec:
        """With this node's folder, once every node has one: sharded engines load in collectives."""
        self.downloading = model
        folder = folder_with_weights(model)
        self.downloading = None
        self._ranks.wait_for_all()
        return replace(model, folder=folder)


def _check_reachable(job: TrainJob | AnswerJob) -> None:
    needed = {"output": job.train_tokens if isinstance(job, TrainJob) else job.prompts}
    if job.model.origin is None:
        needed["model.path"] = job.model.folder
    for key, path in needed.items():
        if not path.exists():
            raise WorkerError(
                f"{key}: the node {socket.gethostname()} cannot see {path}. "
                "Name a folder that every node mounts at the same path, or an s3:// or gs:// URI."
            )
    if isinstance(job, TrainJob):
        try:
            tempfile.NamedTemporaryFile(dir=job.staging).close()
        except OSError as error:
            if is_machine_fault(error):
                raise
            raise WorkerError(
                f"output: the node {socket.gethostname()} cannot write to {job.staging} ({error.strerror})."
            ) from None


def _lora_of(job: TrainJob | AnswerJob) -> LoraSpec | None:
    if isinstance(job, TrainJob):
        return job.lora
    return None if job.adapter is None else read_spec(job.adapter)
