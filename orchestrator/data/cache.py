"""Prepared splits on disk, under the hash of everything that decides their content."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.data.token_writer import Counts
from orchestrator.errors import InputError
from orchestrator.text_files import open_text
from trainers import tokens

# Raise it when the same input would be prepared differently.
PREPARATION_VERSION = 1
TOKENS_FILE, COUNTS_FILE = "tokens.arrow", "counts.json"


def cache_folder() -> Path:
    if chosen := os.environ.get("RAYSFT_CACHE"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "raysft"


def file_sha256(path: Path) -> str:
    with open_text(path) as file:
        return hashlib.file_digest(file.buffer, "sha256").hexdigest()  # type: ignore[call-overload]


def key_of(*parts: Any) -> str:
    described = json.dumps([PREPARATION_VERSION, tokens.FORMAT, *parts], sort_keys=True)
    return hashlib.sha256(described.encode()).hexdigest()


def cached(key: str, build: Callable[[Path], Counts]) -> tuple[Path, Counts]:
    """The token file for `key`. If it is missing or damaged, `build` writes it."""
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
        counts = build(draft / TOKENS_FILE)
        stored = {"size": (draft / TOKENS_FILE).stat().st_size, "counts": vars(counts)}
        (draft / COUNTS_FILE).write_text(json.dumps(stored))
        if _read(entry) is None:
            shutil.rmtree(entry, ignore_errors=True)
            draft.rename(entry)


def _read(entry: Path) -> Counts | None:
    try:
        stored = json.loads((entry / COUNTS_FILE).read_text())
        whole = (entry / TOKENS_FILE).stat().st_size == stored["size"]
        return Counts(**stored["counts"]) if whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
