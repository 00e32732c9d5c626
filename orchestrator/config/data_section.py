"""The `data` section."""

import codecs
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    Tag,
    TypeAdapter,
    model_validator,
)

from orchestrator.config.values import (
    AutoLength,
    Count,
    Fraction,
    Name,
    Names,
    Positive,
    Section,
    listed,
)

Format = Literal[
    "auto", "messages", "sharegpt", "alpaca", "prompt_completion", "query_response", "text"
]


def _codec(name: str) -> str:
    try:
        "a".encode(name)  # It also refuses codecs that are not for text, such as base64.
    except (LookupError, ValueError):
        raise ValueError("should name a text encoding, such as cp1252, cp1251 or gb18030") from None
    return codecs.lookup(name).name


Encoding = Annotated[Name, AfterValidator(_codec)]


class Columns(Section):
    prompt: Name | None = None
    """The user's turn."""
    input: Name | None = None
    """Text that is added after the prompt, on a new line."""
    response: Name | None = None
    """The answer."""
    chosen: Name | None = None
    """For DPO and ORPO, the better answer."""
    rejected: Name | None = None
    """For DPO and ORPO, the worse answer."""
    system: Name | None = None
    """The system prompt."""
    history: Name | None = None
    """Earlier turns, as `[prompt, answer]` pairs."""
    messages: Name | None = None
    """A list of turns."""
    tools: Name | None = None
    """The tools that the model may call."""
    text: Name | None = None
    """Plain text, for continued pretraining."""


def _share_or_count(value: float) -> float:
    if value >= 1 and not value.is_integer():
        raise ValueError("should be a share below 1, or a whole number of rows")
    return value


class Source(Section):
    path: Path | None = None
    """A file, a folder or a glob."""
    uri: Annotated[str, Field(pattern=r"^(s3|gs)://")] | None = None
    """The same on an object store. A URI that is given as `path` lands here."""
    hub: Name | None = None
    """A dataset's id on the Hugging Face hub."""
    subset: Name | None = None
    """Which of the hub dataset's configurations is read."""
    split: Name | None = None
    """Which of its splits is read. By default, the one that is named like this key."""
    revision: Name | None = None
    """Its branch, tag or commit."""
    rows: Count | None = None
    """Only the first so many rows are read."""
    sample: Annotated[Positive, Field(lt=2**32), AfterValidator(_share_or_count)] | None = None
    """Only so many rows are read, drawn at random by the seed. A value below 1 is a share."""
    weight: Positive | None = None
    """Its share of an epoch, against the other sources' weights."""
    sheet: Name | None = None
    """The sheet of a workbook that has rows on several."""
    format: Format | None = None
    """Replaces `data.format` for this source."""
    columns: Columns | None = None
    """Replaces `data.columns` for this source."""
    encoding: Encoding | None = None
    """Replaces `data.encoding` for this source."""
    ignore_fields: Names | None = None
    """These are ignored beside `data.ignore_fields`."""
    system: str | None = None
    """Replaces `data.system` for this source."""

    @model_validator(mode="after")
    def _names_one_place(self) -> Self:
        if [self.path, self.uri, self.hub].count(None) != 2:
            raise ValueError("needs either `path` or `hub` in each source")
        if self.rows and self.sample:
            raise ValueError("takes either `rows`, for the first ones, or `sample`")
        for key in ("subset", "split", "revision"):
            if not self.hub and getattr(self, key):
                raise ValueError(f"takes `{key}` only with `hub`; with `path`, name the files")
        return self


def _kind(value: Any) -> str:
    return "[source]" if isinstance(value, dict | Source) else "[path]"


Entry = Annotated[
    Annotated[Path, Tag("[path]")] | Annotated[Source, Tag("[source]")], Discriminator(_kind)
]
Sources = Annotated[list[Entry], BeforeValidator(listed), Field(min_length=1)]


def _all_weighted_or_none(entries: list[Path | Source]) -> list[Path | Source]:
    if len({getattr(entry, "weight", None) is None for entry in entries}) > 1:
        raise ValueError("needs a `weight` on every source or on none, as weights are shares")
    return entries


def _unweighted(entries: list[Path | Source]) -> list[Path | Source]:
    if any(getattr(entry, "weight", None) for entry in entries):
        raise ValueError("takes no `weight`, as each of its rows counts once; use `rows`")
    return entries


UnweightedSources = Annotated[Sources, AfterValidator(_unweighted)]


def _mix(value: Any) -> Any:
    try:
        return value if value in ("up", "down") else TypeAdapter(Count).validate_python(value)
    except ValueError:
        raise ValueError("should be `up`, `down` or a number of rows") from None


def _held_out(fraction: float) -> float:
    if not fraction:
        raise ValueError("should be above 0 (to hold out no rows, set train.eval_every=never)")
    return fraction


class DataSection(Section):
    train: Annotated[Sources, AfterValidator(_all_weighted_or_none)]
    """The training data: a file, a folder, a glob, a [source](sources.md) such as `{hub: ID, rows: 500}`,
    or a list of these."""
    mix: Annotated[Literal["up", "down"] | Count, BeforeValidator(_mix)] = "up"
    """How the sources' [weights](sources.md#mixing-sources) are met. `up` repeats rows and leaves none out,
    `down` leaves rows out and repeats none, and a number is the rows of an epoch."""
    validation: UnweightedSources | None = None
    """The validation data. Without it, `validation_fraction` of the training rows are held out."""
    test: UnweightedSources | None = None
    """The prompts for the [blind test](blind-test.md)."""
    format: Format = "auto"
    """The [schema](schemas.md) of the rows. A source's own `format` overrides it."""
    columns: Columns = Columns()
    """The names that your data uses for these fields, as in `{prompt: ticket, response: fix}`. A source's
    own `columns` overrides it."""
    encoding: Encoding | None = None
    """The encoding of text files that are not UTF-8, such as `cp1252`, `cp1251` or `gb18030`. A source's
    own `encoding` overrides it."""
    ignore_fields: Names | None = None
    """Fields to ignore in rows, turns and parts, such as a `label` that holds a class and does not mark a
    bad answer."""
    system: str | None = None
    """A system prompt for the rows that have none, in training and in tests. A source's own `system`
    overrides it."""
    train_on: Literal["all", "last"] = "all"
    """Which of a row's assistant turns count in the loss."""
    max_length: AutoLength = Field("auto", validate_default=True)
    """The longest row, in tokens. `auto` keeps every row that fits the model's context window, and never
    cuts an answer in two."""
    overlong: Literal["truncate", "drop"] = "truncate"
    """What happens to a row that is longer than `max_length`. A row with no labelled token left is always
    dropped."""
    skip_bad_rows: bool = False
    """List [bad rows](schemas.md#bad-rows) and skip them, instead of stopping."""
    allow_special_tokens: bool = False
    """Keep rows whose text contains a special token, such as `<|im_end|>`. Otherwise they are bad rows."""
    allow_empty_answers: bool = False
    """Train on empty answers. Otherwise a row with an empty answer is a bad row."""
    validation_fraction: Annotated[Fraction, AfterValidator(_held_out)] = 0.05
    """The share of training rows to hold out: at least 1 row, and about 1,000 at most. Rows that share a
    prompt stay together."""
    test_fraction: Annotated[Fraction, Field(gt=0)] | None = None
    """The share of training rows to hold out for the blind test, in the same way. If `test` is given too,
    they are still held out, and `test` is what is tested."""
    group_by: Name | None = None
    """The name of a field, such as `customer`. Rows with the same value in it are held out together."""

    def with_defaults(self, entries: Sequence[Path | Source]) -> list[Source]:
        sources = [entry if isinstance(entry, Source) else Source(path=entry) for entry in entries]
        return [
            source.model_copy(
                update={
                    "format": source.format or self.format,
                    "columns": source.columns or self.columns,
                    "encoding": source.encoding or self.encoding,
                    "system": self.system if source.system is None else source.system,
                    "ignore_fields": [*(source.ignore_fields or ()), *(self.ignore_fields or ())],
                }
            )
            for source in sources
        ]
