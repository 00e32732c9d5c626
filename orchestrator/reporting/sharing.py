"""`--share`: takes samples, host names and paths out of what a page is drawn from.

It keeps what it knows to be harmless, so a field that is added to the record later stays private.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel

from orchestrator.config.keys import assign, flattened
from orchestrator.config.values import HUB_ID
from orchestrator.reporting.reading import Run, Sweep
from orchestrator.runs.parts import RecordedSplit
from orchestrator.runs.recorded_config import RecordedConfig
from orchestrator.runs.scores import Scores
from orchestrator.runs.sweep import Trial

Kept = TypeVar("Kept", bound=BaseModel)
LEFT_OUT = "(left out)"
KEPT_WHOLE = (
    "format", "name", "status", "ending", "best", "last_step", "schedule", "versions",
    "performance", "plan", "steps_lost", "useful_share",
)  # fmt: skip
# Any other text in a config may be a path, a host or a piece of a prompt.
PLAIN_TEXT_KEYS = re.compile(
    r"name|model\.(dtype|quantize)|lora\..+|train\..+|data\.overlong"
    r"|parallel\.(engine|device|accelerator|layout|offload_\w+)"
)
DROPPED_SECTIONS = ("env.", "tracking.", "sweep.", "parallel.labels.")
DATA_FACTS = ("rows", "kept", "tokens", "labelled_tokens", "held_out", "token_sha256")
WORKER_FACTS = ("rank", "device", "gpu", "memory_gib")
ATTEMPT_FACTS = (
    "started", "ended", "seconds", "status", "from_step", "to_step", "steps_lost", "workers",
)  # fmt: skip
SCORE_FACTS = (
    "rows", "seen_rows", "leaked_rows", "undecided", "unscored_fields", "base", "adapter", "gain",
    "max_new_tokens", "turns", "few_rows", "over_other_references",
)  # fmt: skip
TRIAL_FACTS = (
    "number",
    "status",
    "steps",
    "best_step",
    "best_val_loss",
    "rung_losses",
    "score",
    "ranking_error",
)


def shared(subjects: Sequence[Run | Sweep]) -> list[Run | Sweep]:
    mask = _Mask()
    return [mask.sweep(one) if isinstance(one, Sweep) else mask.run(one) for one in subjects]


def _only(part: Kept, names: Sequence[str], **others: Any) -> Kept:
    """A copy that lacks all other fields, required ones too, so it is only good for drawing."""
    kept = {name: getattr(part, name) for name in names if name in part.model_fields_set}
    return type(part).model_construct(**kept, **others)


def _split(split: RecordedSplit) -> RecordedSplit:
    return _only(split, DATA_FACTS, files=[_only(file, ("sha256",)) for file in split.files])


def _scores(scores: Scores) -> Scores:
    """Confusions go too: their labels are pieces of the data and of the answers."""
    data = scores.data and _split(scores.data)
    judge = scores.judge and scores.judge.model_copy(update={"model": LEFT_OUT})
    regression = scores.regression and _scores(scores.regression)
    return _only(
        scores,
        SCORE_FACTS,
        regression=regression,
        start=scores.start and _scores(scores.start),
        data=data,
        judge=judge,
    )


class _Mask:
    """Hidden values are numbered, so that a page still shows which are the same."""

    def __init__(self) -> None:
        self._seen: dict[str, dict[str, int]] = {}

    def _number(self, kind: str, value: Any) -> int:
        seen = self._seen.setdefault(kind, {})
        return seen.setdefault(json.dumps(value), len(seen) + 1)

    def setting(self, key: str, value: Any) -> Any:
        parts = value if isinstance(value, list) else [value]
        hub_id = key == "model.path" and HUB_ID.fullmatch(value)
        if hub_id or PLAIN_TEXT_KEYS.fullmatch(key):
            return value
        if all(part is None or isinstance(part, int | float) for part in parts):
            return value
        number = self._number(key, value)
        return LEFT_OUT if number == 1 else f"(left out, {number})"

    def config(self, config: RecordedConfig) -> RecordedConfig:
        stored: dict[str, Any] = {}
        for key, value in flattened(config.stored).items():
            if not key.startswith(DROPPED_SECTIONS):
                assign(stored, key, self.setting(key, value))
        parallel = _only(config.parallel, ("engine", "zero", "tp", "pp", "ep", "etp"))
        return _only(config, ("lora", "train"), parallel=parallel, stored=stored)

    def run(self, run: Run) -> Run:
        record, error = run.record, run.record.error
        splits = {name: _split(split) for name, split in record.data.splits.items()}
        kept = _only(
            record,
            KEPT_WHOLE,
            config=self.config(record.config),
            model=_only(
                record.model, ("type",), path=self.setting("model.path", record.config.model.path)
            ),
            error=error and _only(error, ("stage",), message="The message is left out."),
            warnings=[LEFT_OUT] * len(record.warnings),
            blind_test=record.blind_test and _scores(record.blind_test),
            setup=record.setup and _only(record.setup, ("dtype", "trainable_parameters")),
            data=_only(record.data, (), **splits),
            hardware=[
                _only(worker, WORKER_FACTS, node=str(self._number("node", worker.node)))
                for worker in record.hardware or ()
            ],
            attempts=[_only(attempt, ATTEMPT_FACTS) for attempt in record.attempts],
        )
        row_scores = [_only(line, ("row", "scores")) for line in run.predictions]
        evals = {str(n): _scores(scores) for n, scores in enumerate(run.evals.values(), 1)}
        return Run(run.label, kept, run.metrics, row_scores, [], evals, run.earlier_evals)

    def trial(self, trial: Trial) -> Trial:
        params = {key: self.setting(key, value) for key, value in trial.params.items()}
        return _only(trial, TRIAL_FACTS, params=params)

    def sweep(self, sweep: Sweep) -> Sweep:
        record = sweep.record
        trials = [self.trial(trial) for trial in record.trials]
        # A hint may quote a value.
        nothing_hidden = [t.params for t in trials] == [t.params for t in record.trials]
        kept = _only(
            record,
            ("name", "status", "rungs", "steps_run", "steps_unpruned", "tied"),
            config=_only(record.config, ("lora",)),
            trials=trials,
            best=record.best and self.trial(record.best),
            warnings=[LEFT_OUT] * len(record.warnings),
            hints=record.hints if nothing_hidden else [],
        )
        runs = {number: self.run(run) for number, run in sweep.trials.items()}
        return Sweep(kept, runs, sweep.winner and self.run(sweep.winner))
