"""`--share`: takes samples, host names and paths out of what a page is drawn from.

It keeps what it knows to be harmless, so a field that is added to the record later stays private.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from orchestrator.config.keys import assign, flattened
from orchestrator.config.values import HUB_ID
from orchestrator.reporting.reading import Run, Sweep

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
SEAT_FACTS = ("rank", "device", "gpu", "memory_gib")
ATTEMPT_FACTS = (
    "started", "ended", "seconds", "status", "from_step", "to_step", "steps_lost", "workers",
)  # fmt: skip
SCORE_FACTS = (
    "rows", "seen_rows", "leaked_rows", "undecided", "unscored_fields", "base", "adapter", "gain",
    "max_new_tokens",
)  # fmt: skip
TRIAL_FACTS = ("number", "status", "steps", "best_step", "best_val_loss")


def shared(subjects: Sequence[Run | Sweep]) -> list[Run | Sweep]:
    mask = _Mask()
    return [mask.sweep(one) if isinstance(one, Sweep) else mask.run(one) for one in subjects]


def _only(mapping: dict[str, Any], keys: Sequence[str]) -> dict[str, Any]:
    return {key: mapping[key] for key in keys if key in mapping}


def _scores(scores: dict[str, Any] | None) -> dict[str, Any] | None:
    """Confusions go too: their labels are pieces of the data and of the answers."""
    if not scores:
        return None
    kept = _only(scores, SCORE_FACTS)
    return {**kept, "regression": _scores(scores.get("regression"))}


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

    def run(self, run: Run) -> Run:
        record, error = run.record, run.record["error"]
        config: dict[str, Any] = {}
        for key, value in flattened(record["config"]).items():
            if not key.startswith(DROPPED_SECTIONS):
                assign(config, key, self.setting(key, value))
        kept = _only(record, KEPT_WHOLE) | {
            "config": config,
            "model": {"path": config["model"]["path"], "type": record["model"]["type"]},
            "error": error and {"stage": error["stage"], "message": "The message is left out."},
            "warnings": [LEFT_OUT] * len(record["warnings"]),
            "blind_test": _scores(record["blind_test"]),
            "setup": _only(record["setup"] or {}, ("dtype", "trainable_parameters")),
            "data": {
                split: _only(facts, DATA_FACTS)
                | {"files": [_only(file, ("sha256",)) for file in facts["files"]]}
                for split, facts in record["data"].items()
            },
            "hardware": [
                _only(seat, SEAT_FACTS) | {"node": self._number("node", seat.get("node"))}
                for seat in record["hardware"] or ()
            ],
            "attempts": [_only(attempt, ATTEMPT_FACTS) for attempt in record["attempts"]],
        }
        marks = [_only(line, ("row", "scores")) for line in run.predictions]
        evals = {str(n): _scores(scores) or {} for n, scores in enumerate(run.evals.values(), 1)}
        return Run(run.label, kept, run.metrics, marks, [], evals, run.earlier_evals)

    def sweep(self, sweep: Sweep) -> Sweep:
        document = sweep.document

        def trial(whole: dict[str, Any]) -> dict[str, Any]:
            params = {key: self.setting(key, value) for key, value in whole["params"].items()}
            return _only(whole, TRIAL_FACTS) | {"params": params}

        trials = [trial(one) for one in document["trials"]]
        # A hint may quote a value.
        nothing_hidden = [t["params"] for t in trials] == [t["params"] for t in document["trials"]]
        kept = _only(document, ("name", "status", "rungs", "steps_run", "steps_unpruned")) | {
            "trials": trials,
            "best": document["best"] and trial(document["best"]),
            "warnings": [LEFT_OUT] * len(document.get("warnings", ())),
            "hints": document.get("hints", []) if nothing_hidden else [],
        }
        runs = {number: self.run(run) for number, run in sweep.trials.items()}
        return Sweep(kept, runs, sweep.winner and self.run(sweep.winner))
