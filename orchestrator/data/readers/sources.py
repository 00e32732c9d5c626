"""Finds the files that a split's sources name, and reads their rows in order."""

import glob
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import compress, groupby, islice, takewhile
from pathlib import Path

from orchestrator import events
from orchestrator.config.data_section import Source
from orchestrator.data.layout import KNOWN_NAMES, Layout
from orchestrator.data.readers.formats import read_records, suffix_of
from orchestrator.data.readers.listing import (
    Listing,
    in_order,
    list_files,
    some,
    without_notes,
    without_workbooks,
)
from orchestrator.data.readers.records import Record
from orchestrator.data.readers.split_names import files_for
from orchestrator.data.values import plain_name
from orchestrator.errors import InputError
from orchestrator.files.remote import local_data
from orchestrator.files.text import file_sha256
from orchestrator.templates.conversation import BadRow
from trainers.batching.order import shuffled

# What `Dataset.map` leaves beside a saved dataset: its rows once more, changed.
MAP_CACHE = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
# Rows have fields of these names, but so do settings and keys.
SETTINGS_NAMES = {"user", "system", "context", "target", "input", "output", "tools", "from", "role"}
# Beside those of the hold-out and the mix.
SAMPLE_STREAM = 2**32 - 3


@dataclass(frozen=True)
class DataFile:
    path: Path
    sha256: str
    layout: Layout
    source: int
    """The index of the source that named it."""
    limit: int | None
    """Of rows, for all the files of that source together."""
    encoding: str | None = None
    sample: tuple[float, int] | None = None
    """A number or a share of rows, for those files together too, and the seed that draws them."""

    def identity(self) -> list[object]:
        """All that decides which rows it gives, wherever it lies."""
        reading = [
            suffix_of(self.path),
            self.encoding,
            {k: v for k, v in vars(self.layout).items() if v is not None},
        ]
        return [self.sha256, *reading, self.source, self.limit, *(self.sample or ())]


def find_files(
    split: str, sources: list[Source], others: Sequence[Source] = (), seed: int = 0
) -> list[DataFile]:
    """`others` are the sources of the other splits, whose files a folder or a glob leaves out."""
    with _blamed_on(split):
        return [
            DataFile(
                path,
                file_sha256(path),
                Layout.of(s),
                index,
                s.rows,
                s.encoding,
                (s.sample, seed) if s.sample else None,
            )
            for index, s in enumerate(sources)
            for path in source_paths(s, split, others)
        ]


def named_files(split: str, sources: list[Source]) -> list[Path]:
    """Every file that the first release would read: no workbook, and none left out for its split."""
    paths: list[Path] = []
    with _blamed_on(split):
        for source in sources:
            if source.hub:
                from orchestrator.data.readers.hub import hub_paths

                paths += hub_paths(source, split, whole=True)
            else:
                listing = _listing(source)
                files = without_notes(without_workbooks(listing.data))
                paths += [listing.root / file for file in files]
    return paths


def records_of(
    files: list[DataFile], note: Callable[[int, str], None] = lambda file, text: None
) -> Iterator[tuple[int, Record]]:
    """Each with the index of its file."""
    for _, group in groupby(enumerate(files), lambda pair: pair[1].source):
        first = (own := list(group))[0][1]
        records: Iterator[tuple[int, Record]] = islice(_records(own, note), first.limit)
        if first.sample:
            wanted, seed = first.sample
            count = sum(1 for _ in _records(own, lambda file, text: None))
            wanted = max(1, round(wanted * count)) if wanted < 1 else wanted
            records = compress(records, shuffled(count, seed, SAMPLE_STREAM) < wanted)
        yield from records


def _records(
    files: list[tuple[int, DataFile]], note: Callable[[int, str], None]
) -> Iterator[tuple[int, Record]]:
    for index, file in files:
        for record in read_records(file.path, file.layout, partial(note, index), file.encoding):
            yield index, record


def source_paths(source: Source, split: str, others: Sequence[Source] = ()) -> list[Path]:
    if source.hub:
        from orchestrator.data.readers.hub import hub_paths

        return hub_paths(source, split)
    listing, place = _listing(source), source.uri or source.path
    if not listing.pattern:
        return [listing.root / file for file in listing.files]
    data = _data_files(listing, source)
    if unread := in_order(set(listing.files) - set(data)):
        events.warn(f"data.{split}: not read from {place}: {some(unread)}.")
    theirs = _claimed(source, listing, split, others)
    chosen = files_for(split, {f: listing.splits_of(f) for f in data if f not in theirs})
    left_out = in_order(set(data) - set(chosen))
    if not chosen:
        raise InputError(
            f"{place} holds only files of another split: {some(left_out)}. "
            f"To use one here, name the file itself in data.{split}."
        )
    if left_out:
        events.warn(
            f"data.{split}: left out of {place}, as files of another split: {some(left_out)}. "
            f"To use one here, add the file itself to data.{split}."
        )
    return [listing.root / file for file in chosen]


@contextmanager
def _blamed_on(split: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"data.{split}: {error}") from None
    except OSError as error:
        raise InputError(f"data.{split}: {error.filename}: {error.strerror}.") from None


def _listing(source: Source) -> Listing:
    path = local_data(source.uri) if source.uri else source.path
    assert path is not None
    return list_files(path)


def _data_files(listing: Listing, source: Source) -> list[Path]:
    rows = [
        file
        for file in listing.data
        if not MAP_CACHE.fullmatch(file.name) and not _is_settings_file(listing.root / file, source)
    ]
    # With nothing else there, reading them tells the user which columns to name.
    return without_notes(rows or listing.data)


def _is_settings_file(path: Path, source: Source) -> bool:
    """A .json that is one object and no row, such as a service account's key."""
    if suffix_of(path) != ".json":
        return False
    layout = Layout.of(source)
    try:
        first = list(islice(read_records(path, layout, encoding=source.encoding), 2))
        is_one_object = len(first) == 1 and isinstance(first[0].value(), dict)
    except (InputError, BadRow):  # Reading it will say what is wrong.
        return False
    return is_one_object and not is_row(first[0], layout)


def is_row(record: Record, layout: Layout) -> bool:
    """Whether it is meant as one, good or bad."""
    try:
        value = record.value()
    except BadRow:
        return False
    items = value[:1] if isinstance(value, list) else [value]
    names = {plain_name(name) for item in items if isinstance(item, dict) for name in item}
    known = names & (KNOWN_NAMES | {"role", "from", "chosen", "rejected"})
    return len(known) > 1 or bool(known - SETTINGS_NAMES or names & set(layout.columns.values()))


def _claimed(source: Source, listing: Listing, split: str, others: Sequence[Source]) -> set[Path]:
    """The files that another split names by themselves, or by a narrower folder or glob."""
    ours, shared = _by_identity(source, listing), set[object]()
    for other in others:
        if other.hub or bool(other.uri) != bool(source.uri):
            continue
        try:
            their_listing = _listing(other)
        except InputError:  # It is reported when its own split is read.
            continue
        theirs = _by_identity(other, their_listing)
        named = {key: their_listing.splits_of(files[0]) for key, files in theirs.items()}
        if not their_listing.pattern:
            shared.update(theirs)
        elif split == "train" and not ours.keys() <= theirs.keys():
            shared.update(key for key, splits in named.items() if "train" not in splits)
        elif split != "train" and theirs.keys() <= ours.keys():
            shared.update(key for key, splits in named.items() if not splits)
    return {file for key in shared for file in ours.get(key, ())}


def _by_identity(source: Source, listing: Listing) -> dict[object, list[Path]]:
    """Links to one file are one file, and so are the local copies of one object."""
    files: dict[object, list[Path]] = {}
    parts = (source.uri or "").rstrip("/").split("/")
    folder = "/".join(takewhile(lambda part: not glob.has_magic(part), parts))
    for file in listing.data:
        if source.uri:
            key: object = f"{folder}/{file.as_posix()}" if listing.pattern else source.uri
        else:
            status = (listing.root / file).stat()
            key = (status.st_dev, status.st_ino or (listing.root / file).resolve())
        files.setdefault(key, []).append(file)
    return files
