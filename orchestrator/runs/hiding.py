"""Keeps the values of `env` off every page. The first release recorded most of them in clear."""

from typing import Any

from orchestrator.config.environment import REDACTED, swept_secrets, without_secrets
from orchestrator.config.redaction import scrubbed

# Where a library's message may have quoted one.
MESSAGES = ("error", "message", "cause", "warnings")


def record_to_show(record: dict[str, Any]) -> dict[str, Any]:
    shown = _cleaned(record, record["config"])
    if trial := record.get("trial"):
        shown["trial"] = _trial_to_show(trial, {})
    return shown


def sweep_to_show(document: dict[str, Any]) -> dict[str, Any]:
    config, trials = document.get("config", {}), document["trials"]
    secret = {key for trial in trials for key in swept_secrets(trial["params"])}
    hints = [hint for hint in document.get("hints", ()) if not any(key in hint for key in secret)]
    return _cleaned(document, config) | {
        "trials": [_trial_to_show(trial, config) for trial in trials],
        "best": document["best"] and _trial_to_show(document["best"], config),
        "hints": hints,
    }


def _trial_to_show(trial: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    params = trial.get("params", {})
    swept = {key: str(params[key]) for key in swept_secrets(params)}
    shown = trial | {"params": params | dict.fromkeys(swept, REDACTED)}
    return _cleaned(shown, {"env": config.get("env", {}) | swept})


def _cleaned(document: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    shown = document | {
        key: _cleaned(value, config)
        if isinstance(value, dict)
        else scrubbed(value, config.get("env") or {})
        for key, value in document.items()
        if key in MESSAGES
    }
    if "attempts" in document:
        shown["attempts"] = [_cleaned(attempt, config) for attempt in document["attempts"]]
    return shown | ({"config": without_secrets(config)} if "config" in document else {})
