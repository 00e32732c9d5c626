"""Prepares all splits of a config, and says what happened to their rows."""

from dataclasses import dataclass
from typing import Any

from orchestrator.config.schema import Config
from orchestrator.data.splits import Split, hold_out, prepare_split
from orchestrator.model import Model
from orchestrator.terminal import Terminal


@dataclass(frozen=True)
class PreparedData:
    train: Split
    validation: Split
    test: Split | None

    @property
    def splits(self) -> list[Split]:
        return [split for split in (self.train, self.validation, self.test) if split]

    @property
    def longest(self) -> int:
        return max(self.train.counts.longest, self.validation.counts.longest)

    def summary(self) -> dict[str, Any]:
        return {split.name: split.summary() for split in self.splits}


def prepare_data(config: Config, model: Model, terminal: Terminal) -> PreparedData:
    data = config.data
    train = prepare_split("train", data.train, data, model.template, model.positions)
    if data.validation:
        validation = prepare_split(
            "validation", data.validation, data, model.template, model.positions
        )
    else:
        train, validation = hold_out(train, data.validation_fraction, config.seed)
    for split in (train, validation):
        _report(split, config, model, terminal)
    if not model.template.supplies_end_of_turn:
        terminal.warn(
            "The chat template ends an answer with no special token, so "
            f"{model.template.tokenizer.eos_token} is added to each and trained."
        )
    return PreparedData(train, validation, prepare_test(config, model, terminal))


def prepare_test(config: Config, model: Model, terminal: Terminal) -> Split | None:
    if not config.data.test:
        return None
    split = prepare_split("test", config.data.test, config.data, model.template, model.positions)
    _report(split, config, model, terminal)
    return split


def _report(split: Split, config: Config, model: Model, terminal: Terminal) -> None:
    counts, limit = split.counts, f"data.max_length={config.data.max_length}"

    def warn(number: int, what: str) -> None:
        if number:
            terminal.warn(f"{split.name}: {number:,} of {counts.rows:,} rows {what}")

    if split.name == "test":
        why = f"their prompts fill all {model.positions} positions of the model"
    elif config.data.overlong == "drop":
        why = f"they are over {limit}"
    else:
        why = f"{limit} leaves them no label"
    warn(counts.bad, f"are bad and were skipped:\n{split.listed_problems()}")
    warn(counts.truncated, f"were truncated to {limit}.")
    warn(counts.dropped, f"were dropped: {why}.")
    warn(counts.empty_answers, "have an empty answer.")
    warn(
        counts.split_by_turn,
        "are trained turn by turn, because the template rewrites earlier turns.",
    )
    if split.name != "test" and model.positions and counts.longest > model.positions:
        terminal.warn(
            f"{split.name}: rows of up to {counts.longest:,} tokens exceed the model's "
            f"{model.positions:,} positions. Lower data.max_length."
        )
