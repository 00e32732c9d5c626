"""One driver for each run on an object store, where no lock dies with its process."""

import json
import threading
import time
import uuid
from contextlib import suppress

from orchestrator import events
from orchestrator.errors import InputError, RunFailed
from trainers.storage.outages import Patience
from trainers.storage.stores import Store, StoreDown, StoreRefused

LEASE_FILE, LEASE_FORMAT = ".lease", 1
# No two clocks are compared: a lease is dead when it has been seen not to change for this long.
LEASE_SECONDS = 30.0
PATIENCE_SECONDS = 20


class Lease:
    def __init__(self, uri: str) -> None:
        self._store = Store(uri, PATIENCE_SECONDS)
        self._holder = uuid.uuid4().hex
        self._renewing, self._released = threading.Lock(), threading.Event()
        self._lost = False
        self._take()
        threading.Thread(target=self._keep, daemon=True).start()

    def _take(self) -> None:
        busy = InputError(
            f"Another raysft is working in {self._store.uri}. Wait for it, or choose another name."
        )
        if (seen := self._store.read(LEASE_FILE)) is not None:
            events.say(
                f"Waiting up to {LEASE_SECONDS:g} s, to see that the last driver is gone ..."
            )
            deadline = time.monotonic() + LEASE_SECONDS
            while self._store.read(LEASE_FILE) == seen and time.monotonic() < deadline:
                time.sleep(LEASE_SECONDS / 30)

        def claim() -> None:
            # A write that was called failed may have arrived all the same.
            now = self._store.read(LEASE_FILE)
            if now not in (seen, None) and self._holder.encode() not in (now or b""):
                raise busy
            self._write()

        Patience(self._store.patience).tried(claim)
        # pyarrow has no conditional write. Of two that write at once, the first sees the second's.
        time.sleep(LEASE_SECONDS / 20)
        if not self._is_ours():
            raise busy

    def confirm(self) -> None:
        """Call before each write. After a gap in the renewals, another driver may have taken over."""
        if time.monotonic() - self._renewed > LEASE_SECONDS / 2:
            self._renew()
        if self._lost:
            raise RunFailed(f"Another raysft has taken over {self._store.uri}, so this one stops.")

    def release(self) -> None:
        self._released.set()
        with self._renewing, suppress(StoreDown, StoreRefused):
            if self._is_ours():
                self._store.delete(LEASE_FILE)

    def _keep(self) -> None:
        while not self._released.wait(LEASE_SECONDS / 6):
            with suppress(StoreDown, StoreRefused):
                self._renew()

    def _renew(self) -> None:
        with self._renewing:
            if not self._released.is_set():
                self._lost = self._lost or not self._is_ours()
                if not self._lost:
                    self._write()

    def _is_ours(self) -> bool:
        return self._holder.encode() in (self._store.read(LEASE_FILE) or b"")

    def _write(self) -> None:
        started = time.monotonic()
        lease = {"format": LEASE_FORMAT, "holder": self._holder, "renewed": time.time()}
        # Never tried again: after an outage, the holder has to be read anew.
        Store(self._store.uri, patience=0).write(LEASE_FILE, json.dumps(lease).encode())
        self._renewed = started
