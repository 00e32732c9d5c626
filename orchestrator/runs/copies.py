"""Local copies of what is at a URI, for reading."""

import re
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.files.remote import store_at
from orchestrator.runs.delivery import is_as_delivered
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.mirror import is_hidden
from orchestrator.runs.names import MARKERS, RECORD_FILE
from orchestrator.runs.record import Record
from orchestrator.runs.sweep import SweepRecord
from trainers.storage.stores import Entry, Store, cached_copy, is_uri

RECORDS = re.compile(r"([^/]+/)?(record\.json|sweep\.json|\.lease|evals/[^/]+/scores\.json)")
ONLY_FOR_RESUMING = re.compile(
    r"(trials/\d+/)?(checkpoints|tokens|start)/|trials/\d+/(adapter|model|tokenizer)/"
)


def download_run(uri: str, to: Path) -> None:
    """Its results and records, without what only a resume needs."""
    with store_at(uri) as store:
        for name in _run_files(store):
            store.download(name, to / name)


def local_run(location: str | Path, *also: str) -> Path:
    """The folder itself, or a cached copy of the run at a URI: its results, and what begins as `also`."""
    if not is_uri(location):
        return Path(location)
    with store_at(str(location)) as store:
        files = _run_files(store, also)
        folder = cached_copy(store, files, files, live=True)
        if spare := _spare_files(store, RunFolder(folder)):  # It is made again here, from these.
            cached_copy(store, files, spare, live=True)
        return folder


def local_tokens(run: str) -> Path:
    """The folder itself, or a copy of just the record and the tokens of the run at a URI."""
    if not is_uri(run):
        return Path(run)
    with store_at(run) as store:
        files = {n: e for n, e in store.listing().items() if n.startswith((RECORD_FILE, "tokens/"))}
        return cached_copy(store, files, files, live=True)


def place_here(run: str, ending: str) -> Path | None:
    """What would be written into a run's folder is written here, if the run is at a URI."""
    return Path(f"{run.rstrip('/').rpartition('/')[2]}-{ending}") if is_uri(run) else None


def local_records(output: str) -> Path:
    """The folder itself, or a copy of just the records of the runs below a URI."""
    if not is_uri(output):
        return Path(output)
    with store_at(output) as store:
        records = {n: e for n, e in store.listing().items() if RECORDS.fullmatch(n)}
        return cached_copy(store, records, records, live=True)


def _spare_files(store: Store, folder: RunFolder) -> list[str]:
    """Unless the result is whole, its other copies: checkpoints' weights, and a sweep's best trial."""
    record = folder.read_record()
    if not (record and record.best) or _result_is_whole(folder, record):
        return []
    home = ""
    with suppress(InputError):  # The result opens without sweep.json.
        if (sweep := SweepRecord.read(folder.sweep_file)) and sweep.best:
            home = f"({re.escape(sweep.best.folder)}/)?"
    step = f"{record.best.step:06}"
    spare = rf"{home}(adapter/|model/|tokenizer/|checkpoints/step-{step}/(weights/|state\.json))"
    return [name for name in store.listing() if re.match(spare, name)]


def _result_is_whole(folder: RunFolder, record: Record) -> bool:
    if not record.checksums:  # An adapter's spare copies are small, and a model's are not.
        return (folder.result(full=True) / "config.json").exists()
    return is_as_delivered(folder, record)


def _run_files(store: Store, also: tuple[str, ...] = ()) -> dict[str, Entry]:
    files = store.listing()
    if not MARKERS & files.keys():
        raise InputError(f"{store.uri} is not a run: it has no record.json. Name <output>/<name>.")
    return {
        n: e
        for n, e in files.items()
        if n.startswith(also) or not (is_hidden(n) or ONLY_FOR_RESUMING.match(n))
    }
