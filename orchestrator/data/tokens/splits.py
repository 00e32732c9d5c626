"""A prepared split, and how the files that its sources name become one."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.data_section import DataSection, Source
from orchestrator.data import cache
from orchestrator.data.counts import Counts
from orchestrator.data.readers.records import Record, place
from orchestrator.data.readers.sources import DataFile, find_files, records_of
from orchestrator.data.tokens import metadata
from orchestrator.data.tokens.chunks import ChunkFile
from orchestrator.data.tokens.executor import FEW_CHUNKS, executor
from orchestrator.data.tokens.tokenization import RowTokenizer
from orchestrator.data.tokens.writer import TokenWriter
from orchestrator.errors import InputError
from orchestrator.models.model import Model

MOST_PROBLEMS_SHOWN = 10
PUBLIC_COUNTS = (
    "rows", "kept", "tokens", "labelled_tokens", "token_sha256",
    "truncated", "dropped", "bad", "split_by_turn", "repeated", "longest",
    "formats", "unused_fields",
)  # fmt: skip


@dataclass(frozen=True)
class Split:
    name: str
    files: list[DataFile]
    key: str
    tokens: Path
    counts: Counts
    held_out: bool = False

    @property
    def sources(self) -> list[Path]:
        return [file.path for file in self.files]

    @property
    def metadata(self) -> Path:
        return self.tokens.with_name(cache.METADATA_FILE)

    def problems(self) -> list[str]:
        return [
            f"{place(self.files[file].path, line, item)}: {cause}"
            for file, line, item, cause in self.counts.problems
        ]

    def listed_problems(self) -> str:
        shown = self.problems()[:MOST_PROBLEMS_SHOWN]
        more = [f"... and {self.counts.bad - len(shown):,} more"] * (self.counts.bad > len(shown))
        return "\n".join(shown + more)

    def locate(self, row: int) -> str:
        return self.places([row])[0]

    def places(self, rows: Iterable[int]) -> list[str]:
        return [place(self.files[file].path, *within) for file, *within in self._origins(rows)]

    def records(self, rows: Iterable[int]) -> Iterator[tuple[DataFile, Record]]:
        """Reads these rows from their files again, each once and in the files' order."""
        wanted = set(self._origins(rows))
        for file, record in records_of(self.files):
            if (origin := (file, record.line, record.item)) in wanted:
                yield self.files[file], record
                wanted.remove(origin)
                if not wanted:
                    return

    def _origins(self, rows: Iterable[int]) -> list[tuple[int, int, int]]:
        if not (chosen := list(rows)):
            return []
        columns = metadata.read_columns(self.metadata, "file", "line", "item")
        return list(zip(*(column[chosen].tolist() for column in columns), strict=True))

    def summary(self) -> dict[str, Any]:
        return {
            **{name: getattr(self.counts, name) for name in PUBLIC_COUNTS},
            "held_out": self.held_out,
            "problems": self.problems(),
            "files": [{"path": str(file.path), "sha256": file.sha256} for file in self.files],
            "input_sha256": self.key,
            "preparation": cache.PREPARATION_VERSION,
        }


def prepare_split(
    name: str,
    data: DataSection,
    model: Model,
    others: list[Path | Source],
    *,
    paired: bool = False,
    seed: int = 0,
) -> Split:
    """`others` are the sources of the other splits."""
    files = find_files(
        name, data.with_defaults(getattr(data, name)), data.with_defaults(others), seed
    )
    holds_out = name == "train" and (data.test_fraction or not data.validation)
    group_by = data.group_by if holds_out else None
    layouts = [file.layout for file in files]
    tokenizer = RowTokenizer(
        model.template, data, layouts, name == "test", model.positions, group_by, paired
    )
    key = cache.key_of([file.identity() for file in files], tokenizer.identity())

    def build(folder: Path) -> Counts:
        notes: dict[tuple[int, str], None] = {}
        records = records_of(files, lambda file, text: notes.setdefault((file, text)))
        chunks = ChunkFile.write(folder.parent / "chunks", records)
        unfinished = Split(
            name, files, key, folder / cache.TOKENS_FILE, Counts(paired=paired, notes=list(notes))
        )
        _tokenize(chunks, tokenizer, unfinished)
        return unfinished.counts

    split = Split(name, files, key, *cache.cached(key, build))
    _check_usable(split, data)
    return split


def _tokenize(chunks: ChunkFile, tokenizer: RowTokenizer, split: Split) -> None:
    counts = split.counts
    with ExitStack() as stack:
        writer = stack.enter_context(closing(TokenWriter(split.tokens.parent, counts)))
        if large := len(chunks) > FEW_CHUNKS:
            advance = stack.enter_context(events.progress(f"{split.name} rows", chunks.rows))
        parts = stack.enter_context(closing(executor.get()(chunks, tokenizer)))
        for number, part in enumerate(parts, 1):
            counts.add(part.counts)
            if part.tokens is not None:
                writer.add(part.tokens, part.metadata)
            if large:
                advance(counts.rows, "")
            stops = counts.bad and not tokenizer.data.skip_bad_rows
            if stops and FEW_CHUNKS <= number < len(chunks):
                raise _bad_rows(split, f"the first {counts.rows:,}", tokenizer.data)


def _bad_rows(split: Split, among: str, data: DataSection) -> InputError:
    counts, problems = split.counts, split.listed_problems()
    own = any(getattr(source, "columns", None) for source in getattr(data, split.name))
    if own and "data.columns" in problems:
        problems += (
            "\nA source that has `columns` of its own takes that key there, not in data.columns."
        )
    skip = ", or set data.skip_bad_rows=true to go on without them" * (counts.bad < counts.rows)
    return InputError(
        f"data.{split.name}: {counts.bad:,} of {among} rows are bad. Mend them{skip}.\n" + problems
    )


def _check_usable(split: Split, data: DataSection) -> None:
    counts, key = split.counts, f"data.{split.name}"
    if counts.bad and (not data.skip_bad_rows or counts.bad == counts.rows):
        raise _bad_rows(split, f"{counts.rows:,}", data)
    if counts.rows == 0:
        raise InputError(f"{key}: {split.sources[0]} holds no rows.")
    if counts.kept == 0:
        if split.name == "test":
            raise InputError(f"{key}: every prompt is longer than the model can read.")
        if data.max_length is None:
            raise InputError(
                f"{key}: no row's answer ends within the model's positions. Shorten the rows, "
                "or set data.max_length to train on their beginnings."
            )
        raise InputError(
            f"{key}: no row's answer fits in data.max_length={data.max_length}. Raise it."
        )
