"""Each rank's peak private host memory with sharded, divided and quantized weights, against the model's size.

    python benchmarks/host_memory.py [MODEL] [KEY=VALUE ...]

A real `raysft train` runs on 2 workers, through load, LoRA, steps, validation and saves, while its
workers are sampled from outside. Private memory is anonymous resident memory: the mapped weight
files are shared page cache. The idle worker is one that runs the same job on a model of next to no
size, so it has the same libraries loaded.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
WORKERS = 2
ENGINES = {
    "FSDP2": ["parallel.engine=fsdp"],
    "FSDP2, ep 2": ["parallel.engine=fsdp", "parallel.ep=2"],
    "NF4 but for experts": ["model.quantize=nf4", "model.quantize_experts=false"],
    "NF4": ["model.quantize=nf4"],
}
TRIAGE = Path(__file__).parents[1] / "examples" / "triage"
SAMPLE_SECONDS = 0.02
GIB = 2**30


def private_bytes(process: psutil.Process) -> int:
    memory = process.memory_info()
    return memory.rss - memory.shared


def peaks(arguments: list[str], output: Path) -> tuple[list[int], dict]:
    """Of each worker, and the run's record."""
    command = [sys.executable, "-m", "orchestrator", "train", str(TRIAGE / "train.yaml")]
    run = psutil.Popen([*command, *arguments, f"output={output}"], stdout=sys.stderr)
    highest: dict[psutil.Process, int] = {}
    while run.poll() is None:
        with suppress(psutil.Error):
            if len(highest) < WORKERS:
                for child in run.children(recursive=True):
                    if "RayTrainWorker" in " ".join(child.cmdline()):
                        highest.setdefault(child, 0)
            for worker, peak in highest.items():
                highest[worker] = max(peak, private_bytes(worker))
        time.sleep(SAMPLE_SECONDS if len(highest) == WORKERS else 0.5)
    if run.returncode:
        raise subprocess.CalledProcessError(run.returncode, command)
    return list(highest.values()), json.loads((output / "triage" / "record.json").read_text())


def weightless_twin(model: str, folder: Path) -> Path:
    config = AutoConfig.from_pretrained(model)
    config.update({"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8})
    config.update({"num_attention_heads": 1, "num_key_value_heads": 1})
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    return folder


def main(model: str = MODEL, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        rows = (TRIAGE / "validation.jsonl").read_text().splitlines(keepends=True)
        (scratch / "few.jsonl").write_text("".join(rows[:WORKERS]))
        job = [
            f"parallel.workers={WORKERS}",
            f"train={{steps: 3, global_batch: {WORKERS}, warmup: 0, eval_every: 3, recompute: true}}",
            f"data.validation={scratch / 'few.jsonl'}",
            "data.test=null",
            "model.check_end_of_turn=false",  # The twin's weights are random.
            "env.THP_MEM_ALLOC_ENABLE=1",  # Gathering on CPU is mostly page faults.
            *overrides,
        ]
        twin = weightless_twin(model, scratch / "twin")
        print(
            "| Engine | Model | Idle worker | Each rank's peak above idle | Fullest / model | Validation loss |"
        )
        print("| --- " * 6 + "|")
        idle, _ = peaks([*job, *ENGINES["FSDP2"], f"model.path={twin}"], scratch / "idle")
        for engine, choice in ENGINES.items():
            busy, record = peaks([*job, *choice, f"model.path={model}"], scratch / engine)
            setup = record["setup"]
            size = setup["base_parameters"] * (4 if setup["dtype"] == "float32" else 2)
            above = [peak - min(idle) for peak in busy]
            each = ", ".join(f"{amount / GIB:.2f}" for amount in above)
            print(
                f"| {engine} | {size / GIB:.2f} GiB | {min(idle) / GIB:.2f} GiB | {each} GiB "
                f"| {max(above) / size:.2f} | {record['best']['val_loss']:.4f} |",
                flush=True,
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
