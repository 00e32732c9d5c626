"""The token files in a run's folder. A run goes on from them, however rows are prepared by now."""

from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator import events
from orchestrator.config.data_section import DataSection
from orchestrator.config.schema import Config
from orchestrator.data.audit import Audit, Finding, audit
from orchestrator.data.counts import Counts
from orchestrator.data.preparation import (
    PreparedData,
    other_sources,
    prepare_data,
    prepare_test,
    prepare_training,
)
from orchestrator.data.readers.records import place
from orchestrator.data.readers.sources import find_files, named_files
from orchestrator.data.tokens.splits import PUBLIC_COUNTS, Split
from orchestrator.data.tokens.writer import token_sha256
from orchestrator.errors import InputError
from orchestrator.files.atomic import copy_file
from orchestrator.files.text import file_sha256
from orchestrator.models.model import Model
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.parts import RecordedSplit
from orchestrator.runs.record import Record
from orchestrator.templates.chat_template import ChatTemplate
from orchestrator.templates.fallback import without_fallbacks
from trainers.batching.tokens import TokenFile

SPLITS = ("train", "validation")


class SeenTokens(NamedTuple):
    train: Path
    validation: Path


@dataclass(frozen=True)
class StoredSplit(Split):
    """Known from its token file and the record alone."""

    recorded: RecordedSplit = field(kw_only=True)

    def locate(self, row: int) -> str:
        file, line = TokenFile(self.tokens).origin(row)
        return place(Path(self.recorded.files[file].path), line)

    def summary(self) -> dict[str, Any]:
        return self.recorded.document()


def resumed_data(config: Config, model: Model, record: Record, folder: RunFolder) -> PreparedData:
    """Where the files or the template have changed, it is prepared anew, to be compared."""
    by_prompt = _holds_out_by_prompt(record)
    with events.muted():
        files = _unchanged_files(config, record)
    if files is None or not _adopt_template(model, record):
        return prepare_data(config, model, by_prompt=by_prompt)
    tokens = whole_tokens(folder, record, config, model)
    train, validation = (
        _stored(name, path, files[name], record) for name, path in zip(SPLITS, tokens, strict=True)
    )
    test = prepare_test(config, model)
    return PreparedData(train, validation, test, {"test": _audit(test, record)} if test else {})


def whole_tokens(folder: RunFolder, record: Record, config: Config, model: Model) -> SeenTokens:
    """The run's own files; for one that is damaged or gone, the same tokens made again."""
    found = {name: _find(name, folder, record) for name in SPLITS}
    if lost := [name for name, path in found.items() if path is None]:
        problem = f"{folder.tokens(lost[0])} is damaged or gone"
        remedy = "Put it back, or the data that it was made from, or start anew with name=ANOTHER."
        try:
            with events.muted():
                splits = prepare_training(config, model, by_prompt=_holds_out_by_prompt(record))
        except InputError as error:
            raise InputError(f"{problem}, and cannot be made again: {error}\n{remedy}") from None
        for split in (split for split in splits if split.name in lost):
            if split.counts.token_sha256 != record.data.splits[split.name].token_sha256:
                raise InputError(f"{problem}, and the data now gives other tokens. {remedy}")
            found[split.name] = split.tokens
            events.say(f"{folder.tokens(split.name)} was damaged or gone, and is made again.")
    return SeenTokens(*filter(None, found.values()))


def store_tokens(data: PreparedData, folder: RunFolder, record: Record) -> None:
    """Copies, so that damage to one is no damage to the cache."""
    for split in (data.train, data.validation):
        if not is_whole(own := folder.tokens(split.name), split.name, record):
            copy_file(split.tokens, own)


def is_whole(path: Path, name: str, record: Record) -> bool:
    recorded = record.data.splits[name]
    try:
        status = path.stat()
    except OSError:
        return False
    digest = _token_sha256(path, status.st_ino, status.st_size, status.st_mtime_ns)
    if digest and recorded.preparation is None and "strftime_now" in record.template.text:
        # The first release recorded the hash of each day's tokens, and trained on the first day's.
        return TokenFile(path).rows == recorded.kept
    return digest == recorded.token_sha256


@lru_cache(maxsize=4096)
def _token_sha256(path: Path, *status: int) -> str | None:
    """A sweep asks again at each rung."""
    return token_sha256(path)


def _holds_out_by_prompt(record: Record) -> bool:
    """The first release, which numbered no preparation, held out rows one by one."""
    return record.data.train.preparation is not None


def _find(name: str, folder: RunFolder, record: Record) -> Path | None:
    """A sweep's folder also has its trials' tokens: under their keys, and in their folders."""
    places = [folder.tokens(name), folder.tokens(record.data.splits[name].input_sha256)]
    places += [RunFolder(trial).tokens(name) for trial in sorted(folder.path.glob("trials/*"))]
    return next((path for path in places if is_whole(path, name, record)), None)


def _unchanged_files(config: Config, record: Record) -> dict[str, list[Path]] | None:
    """Each split's files, wherever they lie now, if they are the run's and are read as they were."""
    data, began = config.data, record.config.data
    if _reading(data) != _reading(began):
        return None
    files: dict[str, list[Path]] = {}
    for name in SPLITS:
        if not (sources := data.with_defaults(getattr(data, name) or ())):
            files[name] = files["train"]
            continue
        recorded = list(record.data.splits[name].file_hashes)
        if _holds_out_by_prompt(record):
            others = data.with_defaults(other_sources(name, config))
            found = [(f.path, f.sha256) for f in find_files(name, sources, others)]
        else:  # It also took the files that are named for another split.
            found = [(path, file_sha256(path)) for path in named_files(name, sources)]
        if [digest for _, digest in found] != recorded:
            return None
        files[name] = [path for path, _ in found]
    return files


def _reading(data: DataSection) -> list[Any]:
    options = {
        "rows",
        "sample",
        "sheet",
        "weight",
        "format",
        "columns",
        "encoding",
        "ignore_fields",
        "system",
    }
    sources = (data.with_defaults(getattr(data, name) or ()) for name in SPLITS)
    read = [[source.model_dump(include=options) for source in split] for split in sources]
    return [read, data.allow_empty_answers]


def _adopt_template(model: Model, record: Record) -> bool:
    """Gives the model the run's template, unless the user's has changed."""
    text, source = record.template.text, record.template.source
    if without_fallbacks(model.template.text) != without_fallbacks(text):
        if source != model.section.template or Path(source).is_absolute():
            return False
        # A name, whose Jinja is ours to write, and may have been mended since.
        model.template = ChatTemplate.load(model.spec.folder, model.section, text)
    model.template.tokenizer.chat_template = text or None
    return True


def _audit(test: Split, record: Record) -> Audit:
    """Leaks are found in the training rows' text, so only those that were recorded are known."""
    found, recorded = audit(test, test), record.data.test
    if recorded is None or recorded.token_sha256 != test.counts.token_sha256:
        return found
    exact, near = (
        Finding(leaks.count, leaks.examples) if leaks else None
        for leaks in (recorded.audit.exact_leaks, recorded.audit.near_leaks)
    )
    return replace(found, exact_leaks=exact, near_leaks=near)


def _stored(name: str, tokens: Path, files: list[Path], record: Record) -> Split:
    recorded, answers = record.data.splits[name], record.training_answers
    kept = recorded.kept
    counts = Counts(
        **{count: getattr(recorded, count) for count in PUBLIC_COUNTS},
        # So that they come to the record's `training_answers` again.
        longest_answer=answers.longest,
        json_answers=kept,
        paired=record.config.paired,
        answer_fields={key: kept * (key in answers.common_fields) for key in answers.fields},
    )
    moved = recorded.model_copy(deep=True)
    for file, path in zip(moved.files, files, strict=True):
        file.path = str(path)
    return StoredSplit(name, [], moved.input_sha256, tokens, counts, moved.held_out, recorded=moved)
