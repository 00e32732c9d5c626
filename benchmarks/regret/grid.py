"""Trains every point of a grid to its end, and keeps each validation row's loss along the way.

python -m benchmarks.regret.grid DATA FOLDER TASK...
"""

import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from benchmarks.regret.tasks import write_task
from orchestrator import load_config
from orchestrator.runs.folder import RunFolder
from orchestrator.training.inputs import Checker
from orchestrator.training.jobs import train_job
from orchestrator.tuning.rungs import averaged_steps
from trainers.batching.order import rows_of_step, validation_order
from trainers.batching.tokens import TokenFile
from trainers.distributed.ranks import Ranks
from trainers.job import MicroBatchLimit
from trainers.schedule import learning_rate
from trainers.sharing.stepper import SharedStepper
from trainers.step_timer import StepTimer
from trainers.stepper import Step
from trainers.validation import Validator
from trainers.worker import Worker

CURVES = Path(__file__).with_name("curves")
RATES, RANKS = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2), (2, 8, 32)
# The small model has more to learn, and wants more of both.
SMALL_MODELS_GRID = (1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2), (2, 8, 32, 128)
# The validations that a run makes anyway, and the earliest rung.
SCORED = (7, 12, 24, 36, 48, 60)
# At these, the mean of the recent weights is scored as well, as at a rung.
AVERAGED = (7, 24)


def curves_at_rank(config, grid_rates, rank, worker, folder):
    """By rate, step and row: the losses of the weights, and those of the averaged weights."""
    checker, jobs = Checker(), []
    for rate in grid_rates:
        inputs = checker.check(
            load_config(config, {"train.lr": rate, "lora.rank": rank}), None, folder
        )
        tokens = {
            "train_tokens": inputs.data.train.tokens,
            "validation_tokens": inputs.data.validation.tokens,
        }
        jobs.append(
            replace(train_job(inputs, folder), micro_batch=MicroBatchLimit(tokens=400), **tokens)
        )
    job, members = jobs[0], range(len(jobs))
    base = worker.load(job, lambda _: None)
    stepper = SharedStepper(jobs, base, lambda _: None, StepTimer(base.engine.ranks.device))
    train, validation = TokenFile(job.train_tokens), TokenFile(job.validation_tokens)
    validator, weights = Validator(job, stepper), stepper.stack.bring_forward(members)
    plain, averaged, means = [], [], dict.fromkeys(AVERAGED, 0)

    def score():
        return [own.losses for own in validator.sample(members, 0, range(validation.rows))]

    for step in range(1, job.steps + 1):
        rows = rows_of_step(step, train.rows, job.global_batch, job.seed)
        rates = {n: learning_rate(step, job.steps, jobs[n].optimizer) for n in members}
        stepper.step(Step(train, rows, train.labelled_in(rows), rates, seed=0))
        for member in stepper.members:
            member.progress.step = step
        for end in AVERAGED:
            if step in averaged_steps(end):
                means[end] = means[end] + weights / len(averaged_steps(end))
        if step in SCORED:
            plain.append(score())
        if step in AVERAGED:
            own = weights.clone()
            weights.copy_(means.pop(step))
            averaged.append(score())
            weights.copy_(own)
    stepper.close()
    labelled = [validation.labelled_in([row]) for row in validation_order(validation.rows)]
    return np.swapaxes(plain, 0, 1), np.swapaxes(averaged, 0, 1), labelled


def main(data, folder, *tasks):
    worker = Worker(Ranks(0, 1, 1, torch.device("cuda:0" if torch.cuda.is_available() else "cpu")))
    CURVES.mkdir(exist_ok=True)
    for task in tasks:
        config, found = write_task(task, Path(data), Path(folder, task)), []
        rates, ranks = SMALL_MODELS_GRID if task.startswith("small-") else (RATES, RANKS)
        for rank in ranks:
            started = time.monotonic()
            found.append(curves_at_rank(config, rates, rank, worker, RunFolder(Path(folder, task))))
            best = np.nanmin(found[-1][0].sum(2), 1) / sum(found[-1][2])
            print(
                f"{task}, rank {rank}, {time.monotonic() - started:.0f} s: {best.round(4)}",
                flush=True,
            )
        plain, averaged, labelled = zip(*found, strict=True)
        losses = {"losses": np.float32(plain), "averaged_losses": np.float32(averaged)}
        axes = {"ranks": ranks, "rates": rates, "steps": SCORED, "averaged_steps": AVERAGED}
        np.savez_compressed(CURVES / task, labelled=labelled[0], **losses, **axes)


if __name__ == "__main__":
    main(*sys.argv[1:])
