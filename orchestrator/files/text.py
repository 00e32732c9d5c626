"""Opens users' files, and reads the small ones whole: configs, scripts and templates."""

import hashlib
import io
import json
from pathlib import Path
from typing import Any

from orchestrator.errors import InputError
from orchestrator.files.encodings import decoded

LARGEST, DEEPEST = 2**20, 32


def open_bytes(path: Path) -> io.BufferedReader:
    try:
        return path.open("rb")
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}).") from None


def read_small_text(path: Path) -> str:
    with open_bytes(path) as raw:
        content = raw.read(LARGEST + 1)  # It may be a pipe, which can be read only once.
    if len(content) > LARGEST:
        raise InputError(f"{path}: over {LARGEST >> 20} MiB, too large to be the file meant here.")
    with decoded(io.BufferedReader(io.BytesIO(content)), path, "Save the file as UTF-8.") as file:
        return file.read()


def read_small_json(path: Path) -> Any:
    try:
        content = json.loads(read_small_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: not valid JSON: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: nested too deep, or holds a number too long, to read.") from None
    if deeper_than(content, DEEPEST):
        raise InputError(f"{path}: nested over {DEEPEST} deep.")
    return content


def deeper_than(value: Any, limit: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    inner = value.values() if isinstance(value, dict) else value
    return limit == 0 or any(deeper_than(item, limit - 1) for item in inner)


def file_sha256(path: Path) -> str:
    with open_bytes(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
