"""`raysft eval`: the blind test again, on another file or with other settings."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.data.cache import key_of
from orchestrator.data.preparation import prepare_test
from orchestrator.errors import InputError
from orchestrator.evaluation.evaluator import Evaluator
from orchestrator.evaluation.judge import check_judge
from orchestrator.models.model import Model
from orchestrator.planning.checks import missing_software, refuse_missing
from orchestrator.planning.parallel_keys import with_layout
from orchestrator.pool.pool import Pool
from orchestrator.pool.protocol import NewPool
from orchestrator.runs.events import Tested
from orchestrator.runs.lineage import earlier_tokens, has_its_start
from orchestrator.runs.mirror import Mirror
from orchestrator.runs.names import PREDICTIONS_FILE
from orchestrator.runs.output import opened, place_of
from orchestrator.runs.parts import RecordedSplit
from orchestrator.runs.result import Result, open_result
from orchestrator.runs.scores import EvalScores
from orchestrator.runs.tokens import whole_tokens
from orchestrator.workflows.report import write_report
from trainers.storage.stores import is_uri

STORE_MINUTES = 5
# A folder's name has 255 bytes, and a character up to four.
LONGEST_STEM = 60
CHANGEABLE = (
    "data.test", "data.skip_bad_rows", "blind_test", "parallel", "env", "model.path", "model.dtype",
)  # fmt: skip


@dataclass(frozen=True)
class OpenTest:
    """A run's result, with a test that is ready to be taken."""

    result: Result
    model: Model
    evaluator: Evaluator
    mirror: Mirror | None

    def folder_for(self, *identity: Any) -> Path:
        test, digest = self.evaluator.test.split, key_of(self.evaluator.test.split.key, *identity)
        return (
            self.result.folder.path
            / "evals"
            / f"{test.sources[0].stem[:LONGEST_STEM]}-{digest[:8]}"
        )

    def take(self, new_pool: NewPool) -> tuple[EvalScores, Path]:
        """With the folder that it wrote."""
        result, mirror = self.result, self.mirror
        folder, record, config = result.folder, result.record, result.config
        settings, tested = config.recorded()["blind_test"], None if result.edited else record.best
        destination = self.folder_for(settings, config.model.dtype, tested and tested.document())
        with folder.locked(), new_pool(config, self.model, mirror=mirror) as pool:
            if (stored := folder.read_record()) is None or stored.best != record.best:
                raise InputError(
                    f"{folder.path} got a new best step just now. Give the command again."
                )
            destination.mkdir(parents=True, exist_ok=True)
            scores = EvalScores(
                format=EvalScores.FORMAT,
                **self.evaluator.evaluate(pool, result.weights, folder, destination).document(),
                best=tested,
                data=RecordedSplit.model_validate(self.evaluator.test.split.summary()),
                settings=settings,
                predictions=place_of(destination / PREDICTIONS_FILE, mirror),
                taken=time.time(),
            )
            scores.write(destination / "scores.json")
        return scores, destination


def evaluate_run(
    run: str | PathLike[str],
    overrides: Sequence[str] | Mapping[str, Any] = (),
    new_pool: NewPool = Pool,
) -> EvalScores:
    with open_test(run, overrides) as test:
        check_judge(test.result.config.blind_test.judge)
        scores, destination = test.take(new_pool)
        if (test.result.folder.path / "report.html").exists():
            write_report(test.result.folder.path)
        events.emit(Tested(scores))
        events.say(f"Answers and scores: {destination}", "strong")
        return scores


@contextmanager
def open_test(
    run: str | PathLike[str], overrides: Sequence[str] | Mapping[str, Any]
) -> Iterator[OpenTest]:
    with opened_result(run, overrides, "eval", CHANGEABLE) as (result, mirror):
        record, config, model = result.record, result.config, result.open_base()
        seen = [
            *whole_tokens(result.folder, record, config, model),
            *earlier_tokens(result.folder, record).values(),
        ]
        if record.starting_adapter and not has_its_start(result.folder, record):
            raise InputError(
                f"{result.folder.start} is damaged or gone. The command that made the run copies it "
                "again from model.adapter."
            )
        if (test := prepare_test(config, model)) is None:
            raise InputError(
                f"{result.folder.path} was trained without data.test. Name a test file with --data FILE."
            )
        evaluator = Evaluator(config, model, test, record.training_answers, seen)
        yield OpenTest(result, model, evaluator, mirror)


@contextmanager
def opened_result(
    run: str | PathLike[str],
    overrides: Sequence[str] | Mapping[str, Any],
    command: str,
    changeable: tuple[str, ...],
) -> Iterator[tuple[Result, Mirror | None]]:
    """For a command that has workers answer, and writes into the run's folder."""
    location = str(run).rstrip("/") if is_uri(run) else Path(run)
    with opened(location, STORE_MINUTES) as (path, mirror):
        result = open_result(path, overrides, command, changeable)
        _check_environment(result)
        result.warn_if_unfinished()
        yield result, mirror


def _check_environment(result: Result) -> None:
    # Whatever engine trained it, answering needs none.
    refuse_missing(missing_software(with_layout(result.config, {"engine": "ddp", "workers": 1})))
    for name in sorted(result.record.config.env.keys() - result.config.env.keys()):
        events.warn(
            f"env.{name} was not recorded, so it is not set. Give it again if it is needed."
        )
