"""`raysft eval`: the blind test again, on another file or with other settings."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.data.cache import key_of
from orchestrator.data.preparation import prepare_test
from orchestrator.errors import InputError
from orchestrator.evaluation.evaluator import Evaluator
from orchestrator.planning.checks import missing_software, refuse_missing
from orchestrator.planning.parallel_keys import with_layout
from orchestrator.pool.pool import Pool
from orchestrator.pool.protocol import NewPool
from orchestrator.runs.events import Tested
from orchestrator.runs.names import PREDICTIONS_FILE
from orchestrator.runs.output import opened, place_of
from orchestrator.runs.parts import RecordedSplit
from orchestrator.runs.result import Result, open_result
from orchestrator.runs.scores import EvalScores
from orchestrator.runs.tokens import whole_tokens
from trainers.storage.stores import is_uri

STORE_MINUTES = 5
# A folder's name has 255 bytes, and a character up to four.
LONGEST_STEM = 60
CHANGEABLE = (
    "data.test", "data.skip_bad_rows", "blind_test", "parallel", "env", "model.path", "model.dtype",
)  # fmt: skip


def evaluate_run(
    run: str | PathLike[str],
    overrides: Sequence[str] | Mapping[str, Any] = (),
    new_pool: NewPool = Pool,
) -> EvalScores:
    location = str(run).rstrip("/") if is_uri(run) else Path(run)
    with opened(location, STORE_MINUTES) as (path, mirror):
        result = open_result(path, overrides, "eval", CHANGEABLE)
        folder, record, config = result.folder, result.record, result.config
        _check_environment(result)
        result.warn_if_unfinished()
        model = result.open_base()
        seen = whole_tokens(folder, record, config, model)
        if (test := prepare_test(config, model)) is None:
            raise InputError(
                f"{path} was trained without data.test. Name a test file with --data FILE."
            )
        evaluator = Evaluator(config, model, test, record.training_answers, seen)

        settings, tested = config.recorded()["blind_test"], None if result.edited else record.best
        digest = key_of(test.key, settings, config.model.dtype, tested and tested.document())[:8]
        destination = folder.path / "evals" / f"{test.sources[0].stem[:LONGEST_STEM]}-{digest}"
        with folder.locked(), new_pool(config, model, mirror=mirror) as pool:
            if (stored := folder.read_record()) is None or stored.best != record.best:
                raise InputError(f"{path} got a new best step just now. Give the command again.")
            destination.mkdir(parents=True, exist_ok=True)
            scores = EvalScores(
                format=EvalScores.FORMAT,
                **evaluator.evaluate(pool, result.weights, folder.staging, destination).document(),
                best=tested,
                data=RecordedSplit.model_validate(test.summary()),
                settings=settings,
                predictions=place_of(destination / PREDICTIONS_FILE, mirror),
            )
            scores.write(destination / "scores.json")
        events.emit(Tested(scores))
        events.say(f"Answers and scores: {destination}", "strong")
        return scores


def _check_environment(result: Result) -> None:
    # Whatever engine trained it, answering needs none.
    refuse_missing(missing_software(with_layout(result.config, {"engine": "ddp", "workers": 1})))
    for name in sorted(result.record.config.env.keys() - result.config.env.keys()):
        events.warn(
            f"env.{name} was not recorded, so it is not set. Give it again if it is needed."
        )
