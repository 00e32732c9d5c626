"""The job that hands a run to `raysft submit --fetch`. It runs on the cluster's head.

The dashboard serves Ray's log folder and nothing else, so the run is packed there. The job then
waits to be stopped, and removes what it packed.
"""

import json
import logging
import signal
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from orchestrator.config.loading import load
from orchestrator.errors import InputError, RunFailed
from orchestrator.runs.names import MARKERS
from orchestrator.submitting.fetching import READY

# For a laptop that goes away without stopping the job. A download that has begun can still finish.
KEPT_SECONDS = 3600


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
    from orchestrator.files.remote import store_at
    from orchestrator.runs.copies import download_run
    from orchestrator.runs.delivery import usable_result
    from orchestrator.runs.folder import RunFolder

    folder = RunFolder(location if isinstance(location, Path) else scratch / "run")
    if isinstance(location, str):
        download_run(location, folder.path)
        with store_at(location) as store:  # `eval` and `chat` read what was trained on.
            for name in (name for name in store.listing() if name.startswith("tokens/")):
                store.download(name, folder.path / name)
    if (record := folder.read_record()) and record.status != "running":
        usable_result(folder, record)
    return folder.path


def _hand_over(config_file: str) -> None:
    import ray

    from orchestrator.runs.output import lasting_output, run_location

    config = load(config_file)
    location = run_location(config.model_copy(update={"output": lasting_output(config)}))
    with ray.init(logging_level=logging.CRITICAL, log_to_driver=False) as context:
        logs = Path(context.address_info["session_dir"], "logs")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with tempfile.TemporaryDirectory(prefix="raysft-fetch-", dir=logs) as scratch:
        archive = Path(scratch, "run.tar")
        pack_run(whole_run(location, Path(scratch)), archive)
        offer = {"file": str(archive.relative_to(logs)), "bytes": archive.stat().st_size}
        print(READY + json.dumps(offer), flush=True)
        time.sleep(KEPT_SECONDS)


if __name__ == "__main__":
    try:
        _hand_over(sys.argv[1])
    except (InputError, RunFailed, OSError) as error:
        sys.exit(str(error))
