"""Runs a training command, and times its steps from outside."""

import json
import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.peers import ON_GPU, environment

POLL_SECONDS, MEMORY_SECONDS = 0.02, 5.0


def watch(command, env, folder, steps):
    """Each step is seen in the command's log or, for raysft, in its metrics."""
    log, metrics = folder / "log", folder / "run" / "metrics.jsonl"
    first = last = None
    peak, together, gpu, looked, started = 0, 0, 0, 0.0, time.monotonic()
    with log.open("w") as file:
        process = psutil.Popen(command, env=environment(env), stdout=file, stderr=file)
    while process.poll() is None:
        time.sleep(POLL_SECONDS)
        now = time.monotonic()
        if last is None:
            begun, done = _ours(metrics) if metrics.exists() else _theirs(log, steps)
            first = first or (now if begun else None)
            last = now if done >= steps else None
        if now - looked > MEMORY_SECONDS:
            looked, gpu = now, max(gpu, _gpu_bytes())
            with suppress(psutil.Error, OSError, TypeError):
                family = (process, *process.children(recursive=True))
                peak = max(peak, *(_peak_bytes(member.pid) for member in family))
                together = max(together, sum(member.memory_full_info().pss for member in family))
    if process.returncode or last is None:
        sys.exit(f"{command[0]} failed; see {log}")
    return {
        "first_step_seconds": first - started,
        "step_seconds": (last - first) / steps,
        "peak_gib": (gpu or peak) / 2**30,
        "all_processes_gib": together / 2**30,
    }


def _ours(metrics):
    lines = [json.loads(line) for line in metrics.read_text().split("\n")[:-1]]
    return bool(lines), sum("loss" in line for line in lines)


def _theirs(log, steps):
    """The progress bar is drawn as the first step begins, and each step logs its loss."""
    text = log.read_text(errors="replace")
    return f" 0/{steps} [00:00<?, ?it/s]" in text, len(re.findall(r"\{'loss':", text))


def _peak_bytes(pid):
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def _gpu_bytes():
    if not ON_GPU:
        return 0
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = [
        "nvidia-smi",
        f"--id={card}",
        "--query-gpu=memory.used",
        "--format=csv,noheader,nounits",
    ]
    return 2**20 * int(subprocess.run(query, capture_output=True, check=True).stdout)
