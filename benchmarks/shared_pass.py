"""The time of a step that several trials share, against that of one trial alone.

    python -m benchmarks.shared_pass CONFIG [KEY=VALUE...]

The worker is this process, on a GPU if there is one. The jobs take turns, so that drift meets all alike.
"""

import statistics
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from orchestrator import load_config
from orchestrator.runs.folder import RunFolder
from orchestrator.training.inputs import Checker
from orchestrator.training.jobs import train_job
from trainers.distributed.ranks import Ranks
from trainers.events import Measured
from trainers.job import SharedJob
from trainers.worker import Worker

TOGETHER, ROUNDS, COLD_STEPS = (1, 2, 4, 8), 3, 2


def step_seconds(worker, job, trials):
    with tempfile.TemporaryDirectory() as folder:
        jobs, events = [], []
        for number in range(trials):
            (staging := Path(folder, str(number))).mkdir()
            optimizer = replace(job.optimizer, lr=job.optimizer.lr * (1 + number / trials))
            jobs.append(replace(job, staging=staging, optimizer=optimizer))
        worker.run(SharedJob(tuple(jobs)) if trials > 1 else jobs[0], events.append)
    lines = [event.metrics for event in events if isinstance(event, Measured) and event.member == 0]
    return statistics.median(
        [line["step_seconds"] for line in lines if "loss" in line][COLD_STEPS:]
    )


def main(config, *overrides):
    folder = RunFolder(Path(tempfile.gettempdir()))
    inputs = Checker().check(load_config(config, overrides), None, folder)
    job = replace(
        train_job(inputs, folder),
        train_tokens=inputs.data.train.tokens,
        validation_tokens=inputs.data.validation.tokens,
    )
    job = replace(job, eval_every=job.steps)
    worker = Worker(Ranks(0, 1, 1, torch.device("cuda:0" if torch.cuda.is_available() else "cpu")))
    rounds = [[step_seconds(worker, job, trials) for trials in TOGETHER] for _ in range(ROUNDS)]
    for place, trials in enumerate(TOGETHER):
        seconds = statistics.median(times[place] for times in rounds)
        ratios = ", ".join(f"{times[place] / times[0]:.2f}" for times in rounds)
        print(
            f"{trials} together: {1000 * seconds:.1f} ms a step; times one alone, by round: {ratios}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
