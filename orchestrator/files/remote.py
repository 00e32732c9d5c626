"""Users' files at a URI, for reading."""

import fnmatch
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import InputError
from trainers.storage.stores import Store, StoreDown, StoreRefused, cached_copy

PATIENCE_SECONDS = 20


@contextmanager
def store_at(uri: str) -> Iterator[Store]:
    """For input, whose failures are the user's to mend."""
    try:
        yield Store(uri, PATIENCE_SECONDS)
    except (StoreDown, StoreRefused, OSError) as error:
        raise InputError(str(error)) from None


def local_data(uri: str) -> Path:
    """A cached copy of a file, a folder or what a glob matches."""
    scheme, _, rest = uri.partition("://")
    parts = rest.split("/")
    fixed = next((n for n, part in enumerate(parts) if re.search(r"[*?[]", part)), len(parts))
    with store_at(f"{scheme}://{'/'.join(parts[:fixed])}") as store:
        pattern = "/".join(parts[fixed:])
        if not pattern and (entry := store.entry("")):
            parent = Store(uri.rpartition("/")[0], PATIENCE_SECONDS)
            return cached_copy(parent, {parts[-1]: entry}, parts[-1:]) / parts[-1]
        wanted = pattern.replace("**/", "*") or "*"
        files = {n: e for n, e in store.listing().items() if fnmatch.fnmatchcase(n, wanted)}
        if not files:
            raise InputError(f"{uri}: no such file or folder.")
        return cached_copy(store, files, files) / pattern
