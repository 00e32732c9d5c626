"""What Ray costs a step: one job with it and without, taking turns by the second.

    python -m benchmarks.ray_cost FOLDER [--threads N]

A shared machine's speed drifts by far more than the difference, so each is stopped while the other runs.
With fewer threads than cores, Ray's processes have a core to themselves, as they do beside a GPU.
"""

import argparse
import shutil
import statistics
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.peers import ON_GPU, environment
from benchmarks.watching import family, steps_in

JOB = Path(__file__).parents[1] / "examples" / "triage" / "train.yaml"
TURN_SECONDS, POLL_SECONDS = 1.0, 0.05
WARM_UP, PARTS, PART_STEPS = 5, 5, 100 if ON_GPU else 15


class Contender:
    def __init__(self, entry, folder, threads):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        self._metrics, self._log = folder / "run" / "metrics.jsonl", folder / "log"
        settings = [f"output={folder}", "name=run", "train.steps=10000", "train.eval_every=10000"]
        env = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        settings.append(f"env={env}")
        with self._log.open("w") as log:
            command = [sys.executable, "-m", *entry, JOB, *settings]
            self._process = psutil.Popen(command, env=environment(env), stdout=log, stderr=log)
        while self._steps() < WARM_UP:
            time.sleep(POLL_SECONDS)
        self._family = family(self._process)
        self._signal(psutil.Process.suspend)
        self._seconds = 0.0
        self.marks = []
        """Its own running time at the start of each part."""

    def take_turn(self):
        self._signal(psutil.Process.resume)
        started = time.monotonic()
        while (spent := time.monotonic() - started) < TURN_SECONDS:
            if self._steps() > WARM_UP + 1 + PART_STEPS * len(self.marks):
                self.marks.append(self._seconds + spent)
            time.sleep(POLL_SECONDS)
        self._signal(psutil.Process.suspend)
        self._seconds += time.monotonic() - started

    def end(self):
        self._signal(psutil.Process.resume)
        self._process.kill()

    def _steps(self):
        if self._process.poll() is not None:
            sys.exit(f"It failed; see {self._log}")
        return steps_in(self._metrics) if self._metrics.exists() else -1

    def _signal(self, send):
        for member in self._family:
            with suppress(psutil.NoSuchProcess):
                send(member)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--threads", type=int)
    options, contenders = parser.parse_args(), []
    try:
        for entry in (["benchmarks.without_ray"], ["orchestrator", "train"]):
            contenders.append(
                Contender(entry, options.folder.absolute() / entry[0], options.threads)
            )
        while any(len(one.marks) <= PARTS for one in contenders):
            for one in contenders:
                one.take_turn()
    finally:
        for one in contenders:
            one.end()
    plain, ray = ([one.marks[i + 1] - one.marks[i] for i in range(PARTS)] for one in contenders)
    costs = [ours / theirs - 1 for ours, theirs in zip(ray, plain, strict=True)]
    print(f"A step takes {sum(plain) / PARTS / PART_STEPS:.3f} s without Ray.")
    print(f"Ray adds {statistics.median(costs):+.1%}; by parts,", *(f"{c:+.1%}" for c in costs))


if __name__ == "__main__":
    main()
