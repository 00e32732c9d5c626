"""Brings a run, without its checkpoints, from the cluster to this machine."""

import json
import tarfile
import tempfile
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

from orchestrator import events
from orchestrator.errors import InputError, RunFailed, first_line
from orchestrator.submitting.job_logs import log_lines
from orchestrator.submitting.jobs_api import JobsApi
from orchestrator.submitting.local_copy import MARK, update_copy
from orchestrator.submitting.package import CONFIG_FILE, build_package
from orchestrator.wording import size_text

QUIET_MEBIBYTES = 50
# The job that packs the run on the head, and how its line begins once the archive is ready.
FETCH_JOB, READY = "orchestrator.cli.fetch_job", "raysft-archive-1 "


def check_destination(folder: Path) -> None:
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        taken = folder.exists() and not (folder / MARK).exists() and any(folder.iterdir())
        tempfile.TemporaryFile(dir=folder.parent).close()
    except OSError as error:
        raise InputError(f"--fetch: {folder} cannot be written ({error.strerror}).") from None
    # Checkpoints are never fetched, so these were made here.
    if taken or (folder / "checkpoints").exists():
        raise InputError(
            f"--fetch: {folder} holds files that no fetch brought. Name another folder."
        )


def fetch_run(api: JobsApi, output: str, name: str, folder: Path) -> None:
    """The head does the reading, so this machine needs no right to the cluster's storage."""
    config = {"name": name, "output": output, "model": {"path": "-"}, "data": {"train": "-"}}
    job = api.start(
        {
            "entrypoint": f"python -m {FETCH_JOB} {CONFIG_FILE}",
            "runtime_env": {"working_dir": api.upload(build_package(config))},
        }
    )
    try:
        offer = _wait_for_offer(api, job)
        with tempfile.TemporaryDirectory(prefix=".fetching-", dir=folder.parent) as scratch:
            archive = Path(scratch, "run.tar")
            _download(api, api.details(job)["driver_node_id"], offer, archive)
            with tarfile.open(archive) as packed:
                packed.extractall(Path(scratch, "run"), filter="data")
            check_destination(folder)
            update_copy(Path(scratch, "run"), folder)
    except (OSError, tarfile.TarError) as error:
        raise RunFailed(
            f"The run could not be fetched into {folder}: {first_line(error)}"
        ) from None
    finally:
        with suppress(RunFailed):
            api.stop(job)
    events.say(f"Fetched {size_text(offer['bytes'])}, without checkpoints: {folder}", "strong")


def _wait_for_offer(api: JobsApi, job: str) -> dict[str, Any]:
    cause = None
    for line in log_lines(api, job):
        if line.startswith(READY):
            return dict(json.loads(line.removeprefix(READY)))
        cause = line.strip() or cause
    raise RunFailed(f"Nothing was fetched. {cause or api.details(job).get('message')}")


def _download(api: JobsApi, node: str, offer: dict[str, Any], archive: Path) -> None:
    mebibytes = offer["bytes"] // 2**20
    quiet = events.muted() if mebibytes < QUIET_MEBIBYTES else nullcontext()
    with archive.open("wb") as file, quiet, events.progress("Fetching, MiB", mebibytes) as advance:
        for block in api.log_file(node, offer["file"]):
            file.write(block)
            advance(file.tell() // 2**20, "")
    if archive.stat().st_size != offer["bytes"]:
        raise RunFailed("The download broke off. Fetch again, with --run none.")
