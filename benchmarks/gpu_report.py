"""Tries raysft on this machine's GPUs for ten minutes at most, and writes what happened to one file.

    python -m benchmarks.gpu_report [--to gpu-report.md] [--minutes 10] [--cpu]

It holds memory and speed against the plan, and runs tests/gpu. It exits 1 if anything failed, or
was not reached in time. It downloads nothing and sends nothing.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

import psutil

ROOT = Path(__file__).parents[1]
MEASURING_SHARE = 0.45
GRACE_SECONDS = 15
CORES_FOR_A_TEST_PROCESS, MOST_TEST_PROCESSES = 4, 4


def run_until(deadline, arguments, log, **variables):
    """Its exit status, or None if time ran out. Either way, none of its processes is left."""
    with log.open("w") as output:
        process = psutil.Popen(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env={**os.environ, **variables},
            stdout=output,
            stderr=subprocess.STDOUT,
            # A shell's background job ignores Ctrl-C, which is how pytest is asked for its results.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        return process.wait(max(1, deadline - GRACE_SECONDS - time.monotonic()))
    except psutil.TimeoutExpired:
        family = [process, *process.children(recursive=True)]
        process.send_signal(signal.SIGINT)
        psutil.wait_procs([process], GRACE_SECONDS - 5)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        return None


def machine():
    import torch

    from orchestrator.versions import versions

    cards = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    lines = [f"- GPU {n}: {c.name}, {c.total_memory / 2**30:.1f} GiB" for n, c in enumerate(cards)]
    libraries = ", ".join(f"{name} {version}" for name, version in versions().items())
    return len(cards), [*lines, f"- {libraries}", f"- CUDA {torch.version.cuda or 'is absent'}"]


def measurements(home, deadline):
    """A section's lines, and whether all went well."""
    status = run_until(deadline, ["benchmarks.gpu_memory", home], log := home / "measuring.log")
    file = home / "cases.jsonl"
    cases = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    lines = [
        "| Model | Set-up | Workers | Rows at once | Peak | Planned | Error | A step | Tokens/s | Estimated |",
        "| --- " * 10 + "|",
    ]
    notes = []
    for case in cases:
        name = f"{case['model']}, {case['setup']}"
        notes += [f"- {name}: {warning}" for warning in case.get("warnings", ())]
        if ending := next((key for key in ("refused", "failed") if key in case), None):
            notes += [f"- {name}: {ending}.", *quoted(case[ending])]
            continue
        cells = (
            case["model"],
            case["setup"],
            case["workers"],
            f"{case['rows_at_once']}{', recomputed' * case['recompute']}",
            f"{case['peak_gib']:.1f} GiB",
            f"{case['planned_gib']:.1f} GiB",
            f"{case['planned_gib'] / case['peak_gib'] - 1:+.0%}",
            f"{case['step_seconds']:.2f} s",
            f"{case['tokens_per_second']:,.0f}",
            f"{case['estimated_tokens_per_second']:,.0f}",
        )
        lines.append(f"| {' | '.join(map(str, cells))} |")
    if status is None:
        notes.append(f"- Time ran out after {len(cases)} cases. Give `--minutes` for the rest.")
    elif status:
        notes += [f"- It crashed after {len(cases)} cases.", *quoted(log.read_text()[-3000:])]
    return [*lines, "", *notes], status == 0 and not any("failed" in case for case in cases)


def tests(home, deadline, paths, **variables):
    results, log = home / "tests.xml", home / "tests.log"
    processes = min(MOST_TEST_PROCESSES, psutil.cpu_count() // CORES_FOR_A_TEST_PROCESS)
    options = [f"--numprocesses={processes}", f"--junit-xml={results}", f"--basetemp={home}/tests"]
    status = run_until(deadline, ["pytest", *options, "--tb=short", *paths], log, **variables)
    counts, notes = dict.fromkeys(("passed", "failed", "skipped"), 0), []
    for case in ElementTree.parse(results).iter("testcase") if results.exists() else ():
        if faults := [*case.findall("failure"), *case.findall("error")]:
            counts["failed"] += 1
            notes += [f"- `{case.get('name')}` failed.", *quoted((faults[0].text or "")[-1500:])]
        elif (skip := case.find("skipped")) is not None:
            counts["skipped"] += 1
            notes.append(f"- `{case.get('name')}` was skipped: {skip.get('message')}")
        elif case.get("name"):  # The one that was interrupted has none.
            counts["passed"] += 1
    if status is None:
        notes.append("- Time ran out before the last test. `make test-gpu` has no limit.")
    elif status and not counts["failed"]:
        notes += ["- pytest itself failed.", *quoted(log.read_text()[-3000:])]
    summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
    return [f"{summary}.", "", *notes], status == 0


def quoted(text):
    return ["", *(f"      {line}" for line in text.splitlines()), ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--to", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--cpu", action="store_true", help="With no GPU, try it on tiny models.")
    options = parser.parse_args()
    started, seconds = time.monotonic(), 60 * options.minutes - 5
    gpus, described = machine()
    report = []

    def add(*lines):
        """Written as it grows, so that a machine that is lost leaves what was found."""
        report.extend(lines)
        options.to.write_text("\n".join(report) + "\n")
        print("\n".join(lines), flush=True)

    add("# raysft on GPUs", "", *described, "")
    if not gpus:
        add("**torch found no GPU, so this report says nothing about one.**", "")
        if not options.cpu:
            print("Run this on a machine with GPUs, or try it here with --cpu.", file=sys.stderr)
            return 2
    with tempfile.TemporaryDirectory(prefix="raysft-report-") as folder:
        add("## Memory and speed against the plan", "")
        lines, measured = measurements(Path(folder), started + MEASURING_SHARE * seconds)
        add(*lines, "", "## Tests", "")
        paths = ["tests/gpu"] if gpus else ["tests/trainers/distributed/test_ranks.py"]
        device = {"RAYSFT_TEST_DEVICE": "cuda"} if gpus else {}
        lines, passed = tests(Path(folder), started + seconds, paths, **device)
        add(*lines)
    verdict = "All went well" if measured and passed else "Something failed or was not reached"
    add("", f"{verdict}, in {(time.monotonic() - started) / 60:.1f} minutes.")
    print(f"\nThis is in {options.to}.")
    return 0 if measured and passed else 1


if __name__ == "__main__":
    sys.exit(main())
