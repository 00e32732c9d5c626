"""File operations that leave the old state or the new one, whenever the process is killed."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.new")
    draft.write_text(text, encoding="utf-8", errors="backslashreplace")
    sync(draft)
    draft.replace(path)


def write_json(path: Path, document: Any) -> None:
    write_atomically(path, json.dumps(document, indent=2, ensure_ascii=False) + "\n")


def copy_file(
    source: Path, target: Path, copy: Callable[[Path, Path], object] = shutil.copyfile
) -> Path:
    """By default a file of its own: a change to either leaves the other as it was."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.new")
    draft.unlink(missing_ok=True)
    try:
        copy(source, draft)
        draft.replace(target)
    finally:
        # A full disk gets its room back; and renaming onto a link to the same file leaves both.
        draft.unlink(missing_ok=True)
    return target


def copy_folder(source: Path, target: Path) -> None:
    for file in filter(Path.is_file, source.rglob("*")):
        copy_file(file, target / file.relative_to(source))


def link_or_copy(source: Path, target: Path) -> Path:
    try:
        return copy_file(source.resolve(), target, os.link)
    except OSError:
        return copy_file(source, target)


def publish_folder(draft: Path, target: Path, trash: Path) -> None:
    for path in [*draft.rglob("*"), draft]:
        sync(path)
    target.parent.mkdir(exist_ok=True)
    old = trash / f"old-{target.name}"
    if target.exists():
        target.rename(old)
    draft.rename(target)
    sync(target.parent)
    shutil.rmtree(old, ignore_errors=True)


def remove_folder(folder: Path, trash: Path) -> None:
    shutil.rmtree(folder.rename(trash / f"old-{folder.name}"))
