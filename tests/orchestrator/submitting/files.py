"""Writes and lists the files of a laptop's folder and of a package."""

import json
from pathlib import Path


def write(*names, text=None):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text or json.dumps({"text": name}))


def uploaded(folder):
    return sorted(path.name for path in folder.glob("inputs/**/*") if path.is_file())


def files_in(folder):
    files = folder.rglob("[!.]*")
    return {str(p.relative_to(folder)): p.read_text() for p in files if p.is_file()}
