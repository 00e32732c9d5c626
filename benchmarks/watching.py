"""Runs a training command, and times its steps from outside."""

import json
import re
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from benchmarks.peers import ON_GPU, environment

POLL_SECONDS, MEMORY_SECONDS = (0.005, 0.5) if ON_GPU else (0.05, 5.0)


def watch(command, env, folder, steps, skipped):
    """Each step is seen in the command's log or, for raysft, in its metrics.

    The first `skipped` are not timed.
    """
    log, metrics = folder / "log", folder / "run" / "metrics.jsonl"
    memory, marks, started = Memory(), [], time.monotonic()
    with log.open("w") as file:
        process = psutil.Popen(command, env=environment(env), stdout=file, stderr=file)
    threading.Thread(target=memory.follow, args=[process], daemon=True).start()
    for mark in (0, skipped, steps):
        while _steps_done(log, metrics, steps) < mark:
            if process.poll() is not None:
                sys.exit(f"It failed; see {log}")
            time.sleep(POLL_SECONDS)
        marks.append((time.monotonic(), _processor_seconds(process)))
    if process.wait():
        sys.exit(f"It failed; see {log}")
    (first, _), (warm, before), (last, after) = marks
    spent = [seconds - before.get(pid, 0) for pid, seconds in after.items()]
    return {
        "first_step_seconds": first - started,
        "warm_seconds": warm - started,
        "step_seconds": (last - warm) / (steps - skipped),
        "helpers_share": 1 - max(spent) / (sum(spent) or 1),
        "peak_gib": (memory.gpu or memory.largest) / 2**30,
        "all_processes_gib": memory.together / 2**30,
    }


def _steps_done(log, metrics, steps):
    """-1 until the first begins: as raysft has validated, or as a peer draws its progress bar."""
    if metrics.exists():
        return steps_in(metrics)
    text = log.read_text(errors="replace")
    return text.count("{'loss':") if f" 0/{steps} [00:00<?, ?it/s]" in text else -1


def steps_in(metrics):
    whole_lines = metrics.read_text().split("\n")[:-1]
    return json.loads(whole_lines[-1])["step"] if whole_lines else -1


def family(process):
    return process, *process.children(recursive=True)


def _processor_seconds(process):
    seconds = {}
    for member in family(process):
        with suppress(psutil.Error):
            seconds[member.pid] = sum(member.cpu_times()[:2])
    return seconds


class Memory:
    """Peaks, in bytes."""

    def __init__(self):
        self.largest = self.together = self.gpu = 0
        self._gpu_before = _gpu_bytes()

    def follow(self, process):
        while process.returncode is None:
            self.gpu = max(self.gpu, _gpu_bytes() - self._gpu_before)
            with suppress(psutil.Error, OSError, TypeError):
                members = family(process)
                self.largest = max(self.largest, *(_peak_bytes(one.pid) for one in members))
                self.together = max(self.together, sum(map(_share_bytes, members)))
            time.sleep(MEMORY_SECONDS)


def _peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def _share_bytes(process):
    """Counting shared pages once means walking them, which would hold up a GPU's short steps."""
    return process.memory_info().rss if ON_GPU else process.memory_full_info().pss


def _gpu_bytes():
    free, total = torch.cuda.mem_get_info() if ON_GPU else (0, 0)
    return total - free
