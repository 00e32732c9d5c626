"""`raysft train CONFIG` with its one worker in this process, to show what Ray costs a step."""

import sys
from contextlib import AbstractContextManager
from dataclasses import replace

import torch

from orchestrator.cli import main
from orchestrator.planning.hardware import Hardware
from trainers.distributed.ranks import Ranks
from trainers.memory_use import capacity_bytes
from trainers.worker import Worker


class OwnProcess(AbstractContextManager):
    moving = None

    def __init__(self, *_, **__):
        on_gpu = torch.cuda.is_available()
        self._device = torch.device("cuda:0" if on_gpu else "cpu")
        self.hardware = Hardware(capacity_bytes(self._device) / 2**30, on_gpu=on_gpu)
        self.workers = [{"rank": 0, "gpu": on_gpu, "device": self._device.type}]

    def run(self, job, report, from_checkpoint, until_step):
        job = replace(job, from_checkpoint=from_checkpoint, until_step=until_step)
        return Worker(Ranks(0, 1, 1, self._device)).run(job, report)

    def survey(self, *_):
        return None

    __exit__ = start = pause = survey


if __name__ == "__main__":
    main(["train", *sys.argv[1:]], OwnProcess)
