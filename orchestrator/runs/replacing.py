"""Sets a run aside as NAME.replaced, beside its place, until the run that replaces it has finished."""

import json
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.errors import InputError
from orchestrator.files.remote import store_at
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.mirror import Mirror, is_hidden
from orchestrator.runs.names import MARKERS, RECORD_FILE, SWEEP_FILE
from orchestrator.runs.output import opened, run_location
from trainers.storage.stores import StoreDown, StoreRefused

MARK = "replaced.txt"
EXPLANATION = "raysft deletes this folder when the run that replaces it has finished. To keep it, rename it.\n"
Location = Path | str


def holds_run(location: Location) -> bool:
    return not MARKERS.isdisjoint(_names_in(location))


def is_under_way(location: Location) -> bool:
    """Whether its command was interrupted, or is still running."""
    names = _names_in(location)
    for name in (SWEEP_FILE, RECORD_FILE):
        if name in names:
            with suppress(ValueError, AttributeError):
                return json.loads(_read(location, name)).get("status") in ("running", "interrupted")
    return False


def key_that_reads(config: Config, location: Location) -> str | None:
    """One that names something inside `location`."""

    def resolved(place: str) -> str:
        return f"{Path(place).resolve() if place.startswith('/') else place}/"

    texts = _texts(config.model_dump(mode="json", exclude={"env", "output"}), "")
    inside = (key for key, text in texts if resolved(text).startswith(resolved(str(location))))
    return next(inside, None)


def replaced_runs(location: Location) -> list[Location]:
    """Oldest first."""
    taken = takewhile(_names_in, _places_beside(location))
    return [place for place in taken if MARK in _names_in(place)]


def set_aside(location: Location, patience_minutes: float) -> None:
    aside = next(place for place in _places_beside(location) if not _names_in(place))
    with opened(location, patience_minutes) as (path, mirror), RunFolder.of_any_kind(path).locked():
        if mirror is None:
            (path / MARK).write_text(EXPLANATION)
            path.rename(aside)
        else:  # A store has no rename. The copy is whole before anything is deleted.
            with opened(aside, patience_minutes) as (copy, _):
                shutil.copytree(path, copy, ignore=_hidden, dirs_exist_ok=True)
                (copy / MARK).write_text(EXPLANATION)
            # Its markers go last, or what is left after a kill would be a stranger's files.
            for last in (False, True):
                for entry in path.glob("[!.]*"):
                    if (entry.name in MARKERS) == last:
                        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
                mirror.flush()
    events.say(f"The earlier run is now {aside}. It is deleted when this one has finished.")


def delete_replaced(config: Config, mirror: Mirror | None) -> None:
    """For a run that has finished, and that `mirror` may have yet to store."""
    try:
        for place in reversed(replaced_runs(run_location(config))):
            if key := key_that_reads(config, place):
                raise InputError(f"{key} needs {place}.")
            if mirror:
                mirror.flush()
            if isinstance(place, Path):
                with RunFolder.of_any_kind(place).locked():
                    shutil.rmtree(place)
            else:
                parent, _, name = place.rpartition("/")
                with store_at(parent) as store:
                    store.delete_folder(name)
            events.say(f"Deleted the run that this one replaces, {place}.")
    except (InputError, StoreDown, StoreRefused, OSError) as error:
        events.warn(f"The run that this one replaces was not deleted: {error}")


def _places_beside(location: Location) -> Iterator[Location]:
    for number in count(1):
        name = f"{location}.replaced{f'-{number}' * (number > 1)}"
        yield Path(name) if isinstance(location, Path) else name


def _names_in(location: Location) -> set[str]:
    if isinstance(location, Path):
        return {entry.name for entry in location.glob("[!.]*")}
    with store_at(location) as store:
        return {name for name in store.listing() if not is_hidden(name)}


def _hidden(_folder: str, names: list[str]) -> list[str]:
    return list(filter(is_hidden, names))


def _read(location: Location, name: str) -> bytes:
    if isinstance(location, Path):
        return (location / name).read_bytes()
    with store_at(location) as store:
        return store.read(name) or b""


def _texts(value: Any, key: str) -> Iterator[tuple[str, str]]:
    if isinstance(value, str):
        yield key, value.replace("\0", "")
    elif isinstance(value, list):
        for inner in value:
            yield from _texts(inner, key)
    elif isinstance(value, dict):
        for name, inner in value.items():
            yield from _texts(inner, f"{key}.{name}".lstrip("."))
