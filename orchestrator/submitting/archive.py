"""Packs a run for a fetch. This runs on the cluster's head."""

import tarfile
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.files.remote import store_at
from orchestrator.runs.copies import download_run
from orchestrator.runs.delivery import usable_result
from orchestrator.runs.folder import RunFolder
from orchestrator.runs.names import MARKERS


def pack_run(folder: Path, archive: Path) -> None:
    if not any((folder / name).is_file() for name in MARKERS):
        raise InputError(f"The cluster has no run at {folder}. Check name and output.")

    def results_only(entry: tarfile.TarInfo) -> tarfile.TarInfo | None:
        name = Path(entry.name).name
        return None if name == "checkpoints" or name.startswith(".") else entry

    with tarfile.open(archive, "w", dereference=True) as packed:
        for path in sorted(folder.iterdir()):
            packed.add(path, path.name, filter=results_only)


def whole_run(location: Path | str, scratch: Path) -> Path:
    """The run's folder, or a copy of it. No checkpoint is fetched, so its result is mended here."""
    folder = RunFolder(location if isinstance(location, Path) else scratch / "run")
    if isinstance(location, str):
        download_run(location, folder.path)
        with store_at(location) as store:  # `eval` and `chat` read what was trained on.
            for name in (
                name for name in store.listing() if name.startswith(("tokens/", "start/"))
            ):
                store.download(name, folder.path / name)
    if (record := folder.read_record()) and record.status != "running":
        usable_result(folder, record)
    return folder.path
