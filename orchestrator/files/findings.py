"""Small findings that are slow to make, kept in the cache folder. Any of them may be lost."""

import json
from contextlib import suppress
from typing import Any

from trainers.storage.stores import cache_folder


def remember(key: str, value: Any) -> None:
    with suppress(OSError):
        (folder := cache_folder() / "findings").mkdir(parents=True, exist_ok=True)
        (folder / key).write_text(json.dumps(value, default=str))


def recall(key: str) -> Any:
    try:
        return json.loads((cache_folder() / "findings" / key).read_text())
    except (OSError, ValueError):
        return None
