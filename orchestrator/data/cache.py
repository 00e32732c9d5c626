"""Prepared splits on disk, under the hash of everything that decides their content."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.data.counts import Counts
from orchestrator.errors import InputError
from orchestrator.files.text import file_sha256
from trainers.batching import tokens
from trainers.storage.stores import cache_folder

# Raise it when the same input would give other tokens or counts.
PREPARATION_VERSION = 3
# Raise it when the same row would get other metadata. The keys, which records hold, then stay.
METADATA_VERSION = 2
TOKENS_FILE, COUNTS_FILE = "tokens.arrow", "counts.json"
METADATA_FILE = f"metadata-{METADATA_VERSION}.arrow"


def key_of(*parts: Any) -> str:
    described = json.dumps([PREPARATION_VERSION, tokens.FORMAT, *parts], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()


def cached(key: str, build: Callable[[Path], Counts]) -> tuple[Path, Counts]:
    """The token file for `key`. If it is missing or damaged, `build` fills a folder anew."""
    entry = cache_folder() / "tokens" / key
    if (counts := _read(entry)) is None:
        try:
            _write(entry, build)
        except OSError as error:
            if _read(entry) is None:  # Otherwise another process was quicker.
                raise InputError(
                    f"{entry.parent}: cannot write prepared data ({error.strerror or error}). "
                    "Set RAYSFT_CACHE to a folder with room."
                ) from None
        counts = _read(entry)
    assert counts is not None
    return entry / TOKENS_FILE, counts


def _write(entry: Path, build: Callable[[Path], Counts]) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".") as scratch:
        (draft := Path(scratch, "entry")).mkdir()
        counts = build(draft)
        (draft / COUNTS_FILE).write_text(
            json.dumps({"sha256": _digests(draft), "counts": vars(counts)})
        )
        if _read(entry) is None:
            shutil.rmtree(entry, ignore_errors=True)
            draft.rename(entry)


def _read(entry: Path) -> Counts | None:
    try:
        stored = json.loads((entry / COUNTS_FILE).read_text())
        return Counts(**stored["counts"]) if _digests(entry) == stored["sha256"] else None
    except (InputError, OSError, ValueError, KeyError, TypeError):
        return None


def _digests(entry: Path) -> list[str]:
    return [file_sha256(entry / name) for name in (TOKENS_FILE, METADATA_FILE)]
