"""The parts of record.json that describe a run's inputs and its speed."""

import hashlib
import platform
import statistics
import subprocess
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.data.preparation import PreparedData
from orchestrator.data.tokens.splits import Split
from orchestrator.models.model import Model
from orchestrator.runs.folder import RECORD_FORMAT
from trainers.job import TrainJob

LIBRARIES = (
    "raysft", "torch", "transformers", "tokenizers", "peft", "ray", "deepspeed", "bitsandbytes",
)  # fmt: skip


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def new_record(config: Config, model: Model, data: PreparedData, job: TrainJob) -> dict[str, Any]:
    template = model.template
    return {
        "format": RECORD_FORMAT,
        "name": config.name,
        "status": "running",
        "error": None,
        "ending": None,
        "best": None,
        "last_step": 0,
        "blind_test": None,
        "warnings": [],
        "config": config.recorded(),
        "schedule": {
            "steps": job.steps,
            "warmup_steps": job.optimizer.warmup_steps,
            "eval_every": job.eval_every,
        },
        "model": model.recorded(),
        "template": {
            "source": config.model.template or "model",
            "arguments": template.arguments,
            "sha256": hashlib.sha256(template.text.encode()).hexdigest(),
            "text": template.text,
        },
        "data": data.summary(),
        "training_answers": asdict(TrainingAnswers.of(data.train)),
        "git": git_state(Path.cwd()),
        "versions": versions(),
        "hardware": None,
        "plan": None,
        "setup": None,
        "performance": {},
        "attempts": [],
        "steps_lost": 0,
        "useful_share": 0.0,
    }


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def git_state(folder: Path) -> dict[str, Any] | None:
    """Of the repository that the command was started in, if there is one."""

    def git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=10
        ).stdout.strip()

    try:
        return {
            "commit": git("rev-parse", "HEAD"),
            "dirty": bool(git("status", "--porcelain", "-uno")),
        }
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def speed(metrics: list[dict[str, Any]]) -> dict[str, float]:
    steps = [line for line in metrics if "step_seconds" in line]
    if not steps:
        return {}
    seconds = [line["step_seconds"] for line in steps]
    return {
        "step_seconds": statistics.median(seconds),
        "tokens_per_second": sum(line["tokens"] for line in steps) / sum(seconds),
    }


@dataclass(frozen=True)
class TrainingAnswers:
    """What the test takes its defaults from. Kept in the record, so `eval` needs no training data."""

    longest: int
    fields: list[str]
    common_fields: list[str]

    @classmethod
    def of(cls, train: Split) -> "TrainingAnswers":
        counts = train.counts
        mostly_json = 2 * counts.json_answers > counts.kept
        common = [name for name, n in counts.answer_fields.items() if n == counts.json_answers]
        return cls(counts.longest_answer, list(counts.answer_fields), common if mostly_json else [])
