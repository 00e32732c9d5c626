"""The record with which a run begins: its inputs, and the software that it runs on."""

import hashlib
import subprocess
from pathlib import Path

from orchestrator.runs.parts import (
    GitState,
    Performance,
    RecordedTemplate,
    Schedule,
    TrainingAnswers,
)
from orchestrator.runs.record import Record
from orchestrator.training.inputs import Inputs
from orchestrator.versions import versions
from trainers.job import TrainJob


def new_record(inputs: Inputs, job: TrainJob) -> Record:
    config, model, data = inputs.config, inputs.model, inputs.data
    template = model.template
    record = Record(
        format=Record.FORMAT,
        name=config.name,
        status="running",
        error=None,
        ending=None,
        best=None,
        last_step=0,
        blind_test=None,
        warnings=[],
        config=config,
        schedule=Schedule(
            steps=job.steps, warmup_steps=job.optimizer.warmup_steps, eval_every=job.eval_every
        ),
        model=model.recorded(),
        template=RecordedTemplate(
            source=config.model.template or "model",
            arguments=template.arguments,
            sha256=hashlib.sha256(template.text.encode()).hexdigest(),
            text=template.text,
        ),
        data=data.summary(),
        training_answers=TrainingAnswers.of(data.train),
        git=git_state(Path.cwd()),
        versions=versions(),
        hardware=None,
        plan=None,
        setup=None,
        performance=Performance(),
        attempts=[],
        steps_lost=0,
        useful_share=0.0,
    )
    if inputs.lineage.ancestors:
        record.lineage = inputs.lineage.ancestors
    return record


def git_state(folder: Path) -> GitState | None:
    """Of the repository that the command was started in, if there is one."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=10
        ).stdout.strip()

    try:
        return GitState(
            commit=git("rev-parse", "HEAD"), dirty=bool(git("status", "--porcelain", "-uno"))
        )
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
