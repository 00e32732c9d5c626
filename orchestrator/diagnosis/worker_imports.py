"""Imports what a worker imports, for each engine and feature, and reports what fails and why.

    python -m orchestrator.diagnosis.worker_imports [FEATURE ...]

It needs only the standard library, so it also runs as a lone script where raysft is not installed.
It needs no GPU. It exits with 1 if an import fails.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

SECONDS, MOST_AT_ONCE, CAUSE_LENGTH = 600, 3, 500


class Feature(NamedTuple):
    packages: tuple[str, ...]
    """It counts as installed where all of these are found."""
    libraries: tuple[str, ...]
    own: tuple[str, ...] = ()
    """raysft's modules, which are left out where it is not installed."""


# Statements and not modules' names: transformers loads lazily, so its bare import proves nothing.
FEATURES = {
    "train": Feature(
        ("torch",),
        (
            "import ray.train",
            "import torch",
            "from ray.train.torch import TorchTrainer",
            "import filelock, numpy, psutil, safetensors.torch, tenacity",
            "from pyarrow.fs import GcsFileSystem, S3FileSystem",
            "from huggingface_hub import snapshot_download",
            "from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM",
            "import accelerate",
            "from peft import LoraConfig, get_peft_model",
            "from torch.distributed.fsdp import fully_shard",
        ),
        ("import orchestrator.pool.worker_loop, trainers.worker, trainers.engines.fsdp",),
    ),
    "deepspeed": Feature(
        ("deepspeed",), ("import deepspeed",), ("import trainers.engines.deepspeed",)
    ),
    "qlora": Feature(
        ("bitsandbytes",),
        (
            "import bitsandbytes",
            # Its import hides that its CUDA library did not load; the first use of it does not.
            "import bitsandbytes.cextension, torch; "
            "torch.cuda.is_available() and bitsandbytes.cextension.get_native_library()",
        ),
    ),
    "compressed-tensors": Feature(("compressed_tensors",), ("import compressed_tensors",)),
    # transformers hides a failure of these two, and takes a slow loop that needs far more memory.
    "flash-linear-attention": Feature(
        ("fla",), ("from fla.ops.gated_delta_rule import chunk_gated_delta_rule",)
    ),
    "causal-conv1d": Feature(
        ("causal_conv1d",), ("from causal_conv1d import causal_conv1d_fn, causal_conv1d_update",)
    ),
    "megatron": Feature(
        ("megatron", "transformer_engine"),
        (
            "import transformer_engine.pytorch",
            "import megatron.core",
            "from mcore_bridge.bridge import gpt_bridge",
            "from swift.megatron.pipelines.train.sft import MegatronSft",
        ),
        ("import trainers.megatron.stepper",),
    ),
    "megatron-cpu": Feature(
        ("megatron", "trainers"),
        (
            "from trainers.megatron.training import prepare_imports; prepare_imports(on_gpu=False)",
            "import trainers.megatron.stepper",
        ),
    ),
}
KERNELS = ["flash-linear-attention", "causal-conv1d"]
ON_GPUS = [name for name in FEATURES if name != "megatron-cpu"]
ON_CPUS = ["train", "deepspeed", "qlora", "compressed-tensors", "megatron-cpu"]


class Failure(NamedTuple):
    feature: str
    statement: str
    cause: str


def is_installed(feature: str) -> bool:
    return all(map(find_spec, FEATURES[feature].packages))


def statements_of(feature: str, model_type: str | None = None, gpu: bool = False) -> list[str]:
    """In a worker's order, so `train` comes first: which library loads first can decide a clash."""
    statements: list[str] = []
    for name in dict.fromkeys(("train", feature)):
        statements += FEATURES[name].libraries
        statements += FEATURES[name].own if find_spec("trainers") else ()
    if model_type and feature == "train":
        statements.append(
            "from transformers import CONFIG_MAPPING as C, MODEL_FOR_CAUSAL_LM_MAPPING as M; "
            f"{model_type!r} in C and M.get(C[{model_type!r}], None)"
        )
    if gpu and feature == "train":  # It fails with too old a driver, or with torch's CPU build.
        statements.append("import torch; torch.cuda.init()")
    return statements


def check_imports(
    features: Sequence[str],
    model_type: str | None = None,
    seconds: int = SECONDS,
    *,
    gpu: bool = False,
) -> list[Failure]:
    """Each feature has a process of its own, so a crash or a hang is a failure like any other."""

    def check(feature: str) -> list[Failure]:
        failed = run_statements(statements_of(feature, model_type, gpu), seconds)
        return [Failure(feature, *failure) for failure in failed.items()]

    with ThreadPoolExecutor(min(MOST_AT_ONCE, os.cpu_count() or 1)) as threads:
        return [failure for failures in threads.map(check, features) for failure in failures]


def run_statements(statements: list[str], seconds: int) -> dict[str, str]:
    """The cause of each statement's failure. None runs after one that ends the process."""
    with tempfile.TemporaryDirectory() as folder:
        causes, log = Path(folder, "causes"), Path(folder, "log")
        causes.touch()
        order = json.dumps([sys.path, statements, str(causes), seconds])
        with log.open("wb") as output:
            child = subprocess.Popen(
                [sys.executable, "-P", __file__, "--child", order],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            with suppress(subprocess.TimeoutExpired):
                child.wait(seconds + 10)
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)  # With any compiler that an import started.
        ran = [json.loads(line) for line in causes.read_text().splitlines()]
        if len(ran) < len(statements):
            ran.append(_ending(child.wait(), seconds, log.read_text(errors="replace")))
    return {statement: cause for statement, cause in zip(statements, ran, strict=False) if cause}


def distinct(failures: Iterable[Failure]) -> list[Failure]:
    """One broken library fails every import that leads to it, and is named once."""
    first: dict[str, Failure] = {}
    for failure in failures:
        first.setdefault(failure.cause, failure)
    return list(first.values())


def _ending(status: int, seconds: int, log: str) -> str:
    if status == -signal.SIGALRM:
        return f"it did not end within {seconds} s"
    how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
    last = "".join(log.strip().splitlines()[-1:])[-CAUSE_LENGTH:]
    return f"it ended the process ({how})" + (f", after writing: {last}" if last else "")


def _cause(error: BaseException) -> str:
    """The innermost: transformers wraps every failure in "Could not import module"."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())}"[:CAUSE_LENGTH]


def _child(path: list[str], statements: list[str], causes: str, seconds: int) -> None:
    signal.alarm(seconds)  # The kernel ends it, even inside a C library or once its parent is gone.
    sys.path[:] = path
    with Path(causes).open("w", buffering=1) as file:
        for statement in statements:
            cause = None
            try:
                exec(statement, {})
            except BaseException as error:  # Some libraries call sys.exit.
                cause = _cause(error)
            print(json.dumps(cause), file=file)
    os._exit(0)  # A thread that an import left behind would hold the process.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = f"any of {', '.join(FEATURES)}; by default, all that run on GPUs"
    parser.add_argument("features", nargs="*", metavar="FEATURE", help=names)
    parser.add_argument("--installed", action="store_true", help="leave out absent extras")
    parser.add_argument("--model-type", help="also import this model's code, as in qwen3_5")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="the limit for each feature")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        _child(*json.loads(arguments.child))
    if unknown := set(arguments.features) - FEATURES.keys():
        parser.error(f"{min(unknown)} is no feature. Name {names}.")
    if arguments.seconds < 1:
        parser.error("--seconds takes a whole number from 1.")
    features = arguments.features or ON_GPUS
    if arguments.installed:
        features = [name for name in features if name == "train" or is_installed(name)]
    failures = check_imports(features, arguments.model_type, arguments.seconds)
    for name in features:
        print(f"{name}: {'FAILS' if any(f.feature == name for f in failures) else 'imports'}")
    for failure in distinct(failures):
        print(f"{failure.feature}: `{failure.statement}` fails: {failure.cause}", file=sys.stderr)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
