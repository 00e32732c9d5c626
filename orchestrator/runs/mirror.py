"""Keeps a run on an object store equal to the driver's own copy, from a thread.

A store has no rename. So files go up in an order in which every prefix is a run that resumes: metrics,
tensors, each checkpoint's state.json, the record; and only then is anything deleted.
"""

import os
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrator import events
from orchestrator.errors import InputError, RunFailed
from orchestrator.runs.lease import Lease
from orchestrator.runs.names import MARKERS, METRICS_FILE, RECORD_FILE, SWEEP_FILE
from trainers.checkpoints.state import STATE_FILE
from trainers.storage.outages import Patience
from trainers.storage.stores import Store, StoreDown, StoreRefused

ROUND_SECONDS = 2.0
ORDER = {METRICS_FILE: 0, STATE_FILE: 2, RECORD_FILE: 3, SWEEP_FILE: 4}
CHECKPOINT = re.compile(r"(trials/\d+/)?checkpoints/step-\d+/")
Version = tuple[int, int, int]


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


class Mirror:
    def __init__(self, uri: str, path: Path, lease: Lease, patience: float) -> None:
        self.path, self.store = path, Store(uri, patience)
        self._hasty, self._lease = Store(uri, patience=0), lease
        self._sent: dict[str, Version | None] = {}
        self._arrived: set[str] = set()
        self._pushing, self._closed = threading.Lock(), threading.Event()
        self._pull()
        threading.Thread(target=events.bound(self._keep_pushing), daemon=True).start()

    def name_of(self, path: Path) -> str:
        return path.relative_to(self.path).as_posix()

    def flush(self) -> None:
        """Returns once the store holds what the copy holds now. An outage is waited out."""
        patience, settled = Patience(self.store.patience), set()

        def note(name: str) -> None:
            settled.add(name)
            patience.reached(len(settled))

        patience.tried(lambda: self._push(note))

    def confirm(self) -> None:
        with suppress(StoreDown):
            self._lease.confirm()

    def close(self) -> None:
        self._closed.set()
        self.flush()
        self._drop_staging(self.store.listing())

    def _pull(self) -> None:
        names = self.store.listing()
        visible = [name for name in names if not is_hidden(name)]
        if visible and not MARKERS & names.keys():  # Before anything of a stranger's is touched.
            raise InputError(
                f"{self.store.uri} holds files and is not a run. A run is <output>/<name>."
            )
        self._drop_staging(names)
        for name in visible:
            # Without its state.json, a checkpoint was still going up, or was being deleted.
            if not (inside := CHECKPOINT.match(name)) or f"{inside[0]}{STATE_FILE}" in names:
                self.store.download(name, self.path / name)
            self._sent[name] = None
        self._sent |= self._versions()
        self._arrived.update(self._sent)

    def _drop_staging(self, names: Iterable[str]) -> None:
        for folder in {name.partition(".staging/")[0] for name in names if ".staging/" in name}:
            self.store.delete_folder(f"{folder}.staging")

    def _keep_pushing(self) -> None:
        while not self._closed.wait(ROUND_SECONDS):
            try:
                self._push()
            except StoreDown:
                events.warn(
                    f"{self.store.uri} did not answer for a while; uploads were tried again."
                )
            except (StoreRefused, RunFailed, OSError) as error:  # `flush` raises it for the run.
                events.warn(f"An upload failed: {error}")

    def _push(self, note: Callable[[str], None] = lambda _: None) -> None:
        with self._pushing, self._snapshot() as (held, versions):
            changed = [
                name for name, version in versions.items() if self._sent.get(name) != version
            ]
            for name in sorted(changed, key=self._turn_of):
                self._lease.confirm()
                self._sent[name] = None
                self._hasty.upload(held / name, name)
                self._sent[name] = versions[name]
                self._arrived.add(name)
                note(name)
            gone = self._sent.keys() - versions.keys()
            for name in sorted(gone, key=lambda name: not name.endswith(STATE_FILE)):
                self._lease.confirm()
                self._hasty.delete(name)
                del self._sent[name]
                self._arrived.discard(name)
                note(name)

    def _turn_of(self, name: str) -> int:
        if name.rpartition("/")[2] in MARKERS and name not in self._arrived:
            return -1  # The first time, it is what says that the other files are a run's.
        return ORDER.get(name.rpartition("/")[2], 1)

    @contextmanager
    def _snapshot(self) -> Iterator[tuple[Path, dict[str, Version]]]:
        """Links to the files that have changed, since training goes on and prunes its checkpoints."""
        held = self.path.with_name(f".{self.path.name}.snapshot")
        while True:
            shutil.rmtree(held, ignore_errors=True)
            with suppress(FileNotFoundError):
                versions = self._versions()
                for name in (name for name in versions if self._sent.get(name) != versions[name]):
                    (held / name).parent.mkdir(parents=True, exist_ok=True)
                    if name.endswith(METRICS_FILE):
                        shutil.copyfile(self.path / name, held / name)
                    else:
                        (held / name).hardlink_to(self.path / name)
                if _identities(self._versions()) == _identities(versions):
                    break
        try:
            yield held, versions
        finally:
            shutil.rmtree(held, ignore_errors=True)

    def _versions(self) -> dict[str, Version]:
        versions = {}
        for folder, inner, files in os.walk(self.path):
            inner[:] = [name for name in inner if not is_hidden(name)]
            for path in (Path(folder, name) for name in files if not is_hidden(name)):
                state = path.stat()
                versions[self.name_of(path)] = state.st_ino, state.st_size, state.st_mtime_ns
        return versions


def _identities(versions: dict[str, Version]) -> dict[str, int]:
    """Equal unless a file was added, removed or replaced; appending does not count."""
    return {name: version[0] for name, version in versions.items()}
