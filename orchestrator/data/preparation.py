"""Prepares all splits of a config, and says what happened to their rows."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.data_section import Source
from orchestrator.config.schema import Config
from orchestrator.data.audit import Audit, PairFindings, audit
from orchestrator.data.tokens.sampling import hold_out, mixed, some_of
from orchestrator.data.tokens.splits import Split, prepare_split
from orchestrator.errors import InputError
from orchestrator.models.model import Model
from orchestrator.templates.chat_template import FALLBACK_REMARKS
from orchestrator.templates.checks import endless_answers, misread_arguments, template_warnings

MOST_FIELDS_NAMED = 8


@dataclass(frozen=True)
class PreparedData:
    train: Split
    validation: Split
    test: Split | None
    audits: dict[str, Audit]

    @property
    def splits(self) -> list[Split]:
        return [split for split in (self.train, self.validation, self.test) if split]

    @property
    def longest(self) -> int:
        return max(self.train.counts.longest, self.validation.counts.longest)

    def summary(self) -> dict[str, Any]:
        audits = {name: {"audit": audit.summary()} for name, audit in self.audits.items()}
        return {split.name: split.summary() | audits.get(split.name, {}) for split in self.splits}


def prepare_data(config: Config, model: Model, *, by_prompt: bool = True) -> PreparedData:
    train, validation = prepare_training(config, model, by_prompt=by_prompt)
    if _has_conversations(train):
        for warning in template_warnings(model.template):
            events.warn(warning)
    # Not the test's remarks: another test split must not change the template, and block a resume.
    model.template.settle({*train.counts.remarks, *validation.counts.remarks})
    test = prepare_test(config, model)
    splits = [split for split in (train, validation, test) if split]
    audits = {split.name: audit(split, train) for split in splits}
    for split in splits:
        if split is not validation or config.validates:
            _warn_of_leaks(split, audits[split.name])
    _warn_of_pairs(train, audits["train"].pairs)
    return PreparedData(train, validation, test, audits)


def prepare_training(
    config: Config, model: Model, *, by_prompt: bool = True
) -> tuple[Split, Split]:
    """The training and validation splits."""
    data = config.data
    train = _prepared("train", config, model)
    if data.test_fraction:
        train, _ = _without_test(train, config)
    if data.validation:
        validation = _prepared("validation", config, model)
        if data.group_by and not data.test_fraction:
            events.warn("data.group_by is ignored, because data.validation is given.")
    elif not config.validates:
        validation = some_of(train, config.seed)
        events.warn(
            f"There is no validation, as train.eval_every is never. `val_loss` is that of "
            f"{validation.counts.kept} training rows, and cannot show overfitting."
        )
    else:
        train, validation = hold_out(
            train, data.validation_fraction, config.seed, data.group_by, by_prompt=by_prompt
        )
        held, rows = validation.counts.kept, validation.counts.kept + train.counts.kept
        if held > 2 * max(1, rows * data.validation_fraction):
            events.warn(
                f"validation: {held:,} of {rows:,} rows are held out, because rows that belong "
                "together stay on one side. With data.validation, all would be trained on."
            )
    sources = data.with_defaults(data.train)
    if weights := [source.weight for source in sources if source.weight]:
        train, sizes = mixed(train, weights, config.seed, data.mix)
        _report_mix(train, sources, sizes)
    return train, validation


def _report_mix(train: Split, sources: list[Source], sizes: list[tuple[int, int]]) -> None:
    lines = [
        f"train: by the weights, an epoch has {train.counts.kept:,} rows, "
        f"{train.counts.repeated:,} of them repeats."
    ]
    for source, (own, taken) in zip(sources, sizes, strict=True):
        lines.append(f"{source.hub or source.uri or source.path}: {taken:,} from its {own:,}")
    events.say("\n  ".join(lines))


def prepare_test(config: Config, model: Model) -> Split | None:
    if config.data.test:
        return _prepared("test", config, model)
    if not config.data.test_fraction:
        return None
    whole = _split("train", config, model)
    if "text" in whole.counts.formats:
        raise InputError("data.test_fraction: plain text asks nothing. Give prompts in data.test.")
    return _without_test(whole, config)[1]


def _without_test(train: Split, config: Config) -> tuple[Split, Split]:
    data = config.data
    return hold_out(train, data.test_fraction or 0, config.seed, data.group_by, name="test")


def other_sources(name: str, config: Config) -> list[Path | Source]:
    data = config.data
    splits = {"train": data.train, "validation": data.validation, "test": data.test}
    others = [sources for split, sources in splits.items() if split != name]
    general = config.blind_test.regression if name != "test" else None
    return [source for sources in (*others, general) for source in sources or ()]


def reasons_not_to_train(config: Config, model: Model, data: PreparedData) -> list[str]:
    """What is known to give a bad adapter. `data` shows the rows all the same."""
    reasons = misread_arguments(model.template)
    if model.positions and data.longest > model.positions:
        reasons.append(
            f"data.max_length: rows of up to {data.longest:,} tokens exceed the model's "
            f"{model.positions:,} positions. Set it to auto, or to {model.positions}; or extend "
            "the model with model.rope_scaling."
        )
    if _has_conversations(data.train) and (
        endless := endless_answers(model.template, model.spec.folder, config)
    ):
        reasons.append(endless)
    return reasons


def inspected(config: Config, model: Model) -> PreparedData:
    data = prepare_data(config, model)
    for reason in reasons_not_to_train(config, model, data):
        events.warn(f"`train` will refuse this. {reason}")
    return data


def _has_conversations(split: Split) -> bool:
    """Plain text does not go through the template."""
    return set(split.counts.formats) != {"text"}


def _split(name: str, config: Config, model: Model) -> Split:
    others = other_sources(name, config)
    return prepare_split(name, config.data, model, others, paired=config.paired, seed=config.seed)


def _prepared(name: str, config: Config, model: Model) -> Split:
    _report(split := _split(name, config, model), config, model)
    return split


def _report(split: Split, config: Config, model: Model) -> None:
    counts, limit = split.counts, f"data.max_length={config.data.max_length}"
    if config.data.max_length is None:
        limit = f"the model's {model.positions} positions"

    def warn(number: int, what: str) -> None:
        if number:
            events.warn(f"{split.name}: {number:,} of {counts.rows:,} rows {what}")

    for file, note in counts.notes:
        events.warn(f"{split.sources[file]}: {note}.")
    unused = sorted(counts.unused_fields)
    if unused or (len(counts.formats) > 1 and split.name != "test"):
        read = ", ".join(f"{name} ({number:,})" for name, number in counts.formats.items())
        names = ", ".join(unused[:MOST_FIELDS_NAMED]) + ", ..." * (len(unused) > MOST_FIELDS_NAMED)
        events.say(f"{split.name}: read as {read}{f'; not trained on: {names}' * bool(unused)}.")
    if split.name == "test":
        why = f"their prompts fill all {model.positions} positions of the model"
    elif config.data.overlong == "drop":
        why = f"they are over {limit}"
    elif config.data.max_length is None:
        why = f"no answer of theirs ends within {limit}"
    else:
        why = f"{limit} leaves them no label"
    warn(counts.bad, f"are bad and were skipped:\n{split.listed_problems()}")
    warn(counts.truncated, f"were truncated to {limit}.")
    warn(counts.dropped, f"were dropped: {why}.")
    warn(
        counts.split_by_turn,
        "are trained turn by turn, because the template rewrites earlier turns.",
    )
    for remark, number in counts.remarks.items():
        saved = remark in FALLBACK_REMARKS.values() and split.name != "test"
        warn(number, remark + " The template saved with the run does the same." * saved)


def _warn_of_pairs(train: Split, pairs: PairFindings | None) -> None:
    if pairs and pairs.equal:
        events.warn(
            f"train: {pairs.equal:,} of {train.counts.kept:,} pairs have the same tokens in both "
            f"answers, as {pairs.equal_examples[0]} has. They teach no preference."
        )
    if pairs and pairs.prefers_a_length:
        share = pairs.chosen_longer / (pairs.chosen_longer + pairs.chosen_shorter)
        events.warn(
            f"train: the chosen answer is the {'longer' if share > 0.5 else 'shorter'} one in "
            f"{max(share, 1 - share):.0%} of the pairs, so the model may learn mere length. Watch "
            "`length` in the blind test."
        )


def _warn_of_leaks(split: Split, found: Audit) -> None:
    exact, near = found.exact_leaks, found.near_leaks
    if exact is None or near is None:
        return
    if split.name == "test":  # The blind test leaves out, and names, those that are the same.
        if near.count:
            ours, theirs = near.examples[0]
            events.warn(
                f"test: {near.count:,} of {split.counts.kept:,} prompts are much like a training "
                f"row's, as {ours} is like {theirs}. If they ask the same thing, remove them."
            )
        return
    if not exact.count + near.count:
        return
    ours, theirs = (exact.examples + near.examples)[0]
    if split.held_out:
        remedy = "data.group_by keeps rows that belong together on one side"
    else:
        remedy = "Its loss will look better than the model is. Remove them from one side"
    events.warn(
        f"{split.name}: {exact.count + near.count:,} of {split.counts.kept:,} prompts leak from "
        f"train ({exact.count:,} exactly, {near.count:,} nearly), as {ours} does from {theirs}. "
        f"{remedy}."
    )
