"""Time and peak memory of `raysft data`, as the input grows, and on files that must be refused.

    python -m benchmarks.preparation [--rows 100000 1000000] [--model FOLDER]

Each figure is of a process of its own, on one core, with an empty cache. The first line, of
100 rows, is the cost of starting. Without `--model` the tokenizer is the tests' tiny one.
"""

import argparse
import gzip
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

START_ROWS = 100
MEMORY_CAP = 2**30
GIGABYTE, BLOCK = 10**9, 10**7
DEPTH = 400_000


@dataclass(frozen=True)
class Outcome:
    status: int
    output: str
    errors: str
    wall: float
    cpu: float
    peak_mib: float


def measured(config: Path, *overrides: str, cap: int | None = None) -> Outcome:
    def limit() -> None:
        if cap:
            resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))

    command = [sys.executable, "-m", "orchestrator", "data", str(config), *overrides, "--json"]
    with (
        tempfile.TemporaryDirectory() as cache,
        tempfile.TemporaryFile("w+") as output,
        tempfile.TemporaryFile("w+") as errors,
    ):
        started = time.monotonic()
        env = {**os.environ, "RAYSFT_CACHE": cache}
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=env, preexec_fn=limit)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        wall = time.monotonic() - started
        output.seek(0), errors.seek(0)
        cpu, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
        return Outcome(process.returncode, output.read(), errors.read(), wall, cpu, peak)


def write_rows(path: Path, count: int) -> None:
    chance = random.Random(0)
    words = ["".join(chance.choices("abcdefghij", k=4)) for _ in range(2000)]
    with path.open("w") as file:
        for _ in range(count):
            asked, answered = (" ".join(chance.choices(words, k=k)) for k in (6, 2))
            file.write(json.dumps({"prompt": asked, "completion": answered}) + "\n")


def hostile_files(folder: Path) -> Iterator[Path]:
    """Each is deleted once it has been tried."""
    long_lines = {
        "line.jsonl": '{"prompt": "',
        "line.json": '[{"prompt": "',
        "line.csv": 'prompt,response\n"',
        "line.jsonl.gz": '{"prompt": "',
    }
    for name, opening in long_lines.items():
        path = folder / name
        with gzip.open(path, "wt", 1) if name.endswith(".gz") else path.open("w") as file:
            file.write(opening)
            file.writelines(["a" * BLOCK] * (GIGABYTE // BLOCK))
        yield path
        path.unlink()
    nested = {
        "deep.json": "[" * DEPTH + "]" * DEPTH,
        "deep.jsonl": '{"a":' * DEPTH + "1" + "}" * DEPTH,
        "deep.yaml": "data: " + "[" * DEPTH + "]" * DEPTH,
    }
    for name, text in nested.items():
        (folder / name).write_text(text)
        yield folder / name


def time_growth(config: Path, sizes: list[int]) -> None:
    print("| Rows | MiB | Tokens | Wall s | CPU s | CPU µs a row, after starting | Peak MiB |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    path, start = config.with_name("rows.jsonl"), None
    for rows in (START_ROWS, *sizes):
        write_rows(path, rows)
        outcome = measured(config)
        if outcome.status:
            raise SystemExit(outcome.errors)
        splits = json.loads(outcome.output).values()
        assert sum(split["kept"] for split in splits) == rows
        each = f"{(outcome.cpu - start.cpu) / rows * 1e6:.0f}" if start else ""
        start = start or outcome
        print(
            f"| {rows:,} | {path.stat().st_size / 2**20:.0f} "
            f"| {sum(split['tokens'] for split in splits):,} | {outcome.wall:.1f} "
            f"| {outcome.cpu:.1f} | {each} | {outcome.peak_mib:.0f} |",
            flush=True,
        )


def time_refusals(config: Path) -> None:
    print(f"\n| Under a cap of {MEMORY_CAP >> 20} MiB | Exit | Wall s | CPU s | Peak MiB | Says |")
    print("| --- | --- | --- | --- | --- | --- |")
    for path in hostile_files(config.parent):
        arguments = [path] if path.suffix == ".yaml" else [config, f"data.train={path}"]
        outcome = measured(*arguments, cap=MEMORY_CAP)
        said = outcome.errors.strip().splitlines()[-1].rpartition("/")[2][:50]
        print(
            f"| {path.name} | {outcome.status} | {outcome.wall:.1f} | {outcome.cpu:.1f} "
            f"| {outcome.peak_mib:.0f} | {said} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="*", default=[100_000, 1_000_000])
    parser.add_argument("--model", help="A folder or a hub id.")
    parser.add_argument("--spread", action="store_true", help="Allow all cores, and Ray Data.")
    parser.add_argument("--no-refusals", action="store_true")
    options = parser.parse_args()
    if not options.spread:
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        os.environ["RAY_ADDRESS"] = "local"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if not (model := options.model):
            # Not in this process: a child's peak memory starts from its parent's.
            model = str(folder / "model")
            make = "import sys, tests.support.tiny as t; t.make_model(sys.argv[1], 'llama')"
            subprocess.run([sys.executable, "-c", make, model], check=True, capture_output=True)
        config = folder / "config.yaml"
        config.write_text(json.dumps({"model": {"path": model}, "data": {"train": "rows.jsonl"}}))
        if options.rows:
            time_growth(config, options.rows)
        if not options.no_refusals:
            time_refusals(config)


if __name__ == "__main__":
    main()
