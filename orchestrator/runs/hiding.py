"""Keeps the values of `env` off every page. The first release recorded most of them in clear."""

from orchestrator.config.environment import REDACTED, swept_secrets, without_secrets
from orchestrator.config.redaction import scrubbed
from orchestrator.runs.record import Record
from orchestrator.runs.recorded_config import RecordedConfig
from orchestrator.runs.sweep import SweepRecord


def record_to_show(record: Record) -> Record:
    shown, env = record.model_copy(deep=True), record.config.env
    shown.config = RecordedConfig.of(without_secrets(record.config.stored))
    # A library's message may have quoted one.
    shown.warnings = scrubbed(shown.warnings, env)
    if shown.error:
        shown.error.message = scrubbed(shown.error.message, env)
    for attempt in shown.attempts:
        attempt.cause = scrubbed(attempt.cause, env)
    if shown.trial:
        shown.trial.params |= dict.fromkeys(swept_secrets(shown.trial.params), REDACTED)
    return shown


def sweep_to_show(sweep: SweepRecord) -> SweepRecord:
    shown, env = sweep.model_copy(deep=True), sweep.config.env
    shown.config = RecordedConfig.of(without_secrets(sweep.config.stored))
    shown.error, shown.warnings = scrubbed([shown.error, shown.warnings], env)
    for trial in filter(None, [shown.best, *shown.trials]):
        swept = {key: str(trial.params[key]) for key in swept_secrets(trial.params)}
        trial.params |= dict.fromkeys(swept, REDACTED)
        trial.error = scrubbed(trial.error, env | swept)
        shown.hints = [hint for hint in shown.hints if not any(key in hint for key in swept)]
    return shown
