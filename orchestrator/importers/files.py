"""Finds the files that an input names."""

import os
from pathlib import Path

from orchestrator.config.values import HUB_ID
from orchestrator.importers.settings import Settings


class SearchPath:
    """Both tools take relative paths from where they are started, which no file records. It is
    usually here, the input's own folder, or a folder above that, such as a clone's root."""

    def __init__(self, file: Path | None, changed_to: str = "") -> None:
        starts = [Path.cwd(), *(Path(os.path.normpath(file.absolute())).parents if file else ())]
        entered = [start / _expanded(changed_to) for start in starts]
        self._folders = [f for f in entered if os.path.isdir(f)] + starts  # noqa: PTH112

    def find(self, path: str) -> Path | None:
        # Unlike Path.exists, this takes a name that is too long or holds a NUL for absent.
        candidates = (folder / _expanded(path) for folder in self._folders)
        found = next(filter(os.path.exists, candidates), None) if path else None
        return Path(os.path.normpath(found)) if found else None

    def absolute(self, path: str) -> Path:
        return Path(os.path.normpath(self._folders[0] / _expanded(path)))

    def require(self, settings: Settings, key: str, path: str) -> Path:
        if found := self.find(local(settings, key, path)):
            return found
        raise settings.refusal(key, f"needs {path}, which {NOT_FOUND}")

    def expect(self, settings: Settings, key: str, path: str) -> str:
        """For what training needs and importing does not."""
        if found := self.find(local(settings, key, path)):
            return str(found)
        settings.remark(key, f"{self.absolute(path)} is not on this machine")
        return str(self.absolute(path))


NOT_FOUND = (
    "is neither here, nor beside the input, nor in a folder above it. "
    "Import from the folder that you start training in"
)


def local(settings: Settings, key: str, path: str) -> str:
    if "://" in path:
        raise settings.refusal(key, "is a URL, and raysft needs a local or mounted path there")
    return path


def looks_like_a_path(text: str) -> bool:
    return not HUB_ID.fullmatch(text)


def _expanded(path: str) -> str:
    return path if "\0" in path else os.path.expanduser(path)  # noqa: PTH111
