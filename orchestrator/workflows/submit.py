"""`raysft submit`: check here, run there."""

import hashlib
import re
import secrets
from collections.abc import Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from orchestrator import events
from orchestrator.config.loading import load
from orchestrator.config.schema import Config
from orchestrator.errors import InputError, RunFailed
from orchestrator.submitting.fetching import check_destination, fetch_run
from orchestrator.submitting.following import follow
from orchestrator.submitting.inputs import Inputs, cluster_output, gather_inputs, rooted_paths
from orchestrator.submitting.jobs_api import JobsApi, jobs_address
from orchestrator.submitting.package import CONFIG_FILE, build_package, size_text
from orchestrator.tuning.space import Space

# Ray kills a stopped job after 3 s, which is too soon to finish a step and save.
STOP_SECONDS = 300


def submit_config(
    file: Path,
    overrides: Sequence[str],
    *,
    address: str | None = None,
    run: str | None = None,
    detach: bool = False,
    fetch: Path | None = None,
    shared: Sequence[Path] = (),
    send_env: Sequence[str] = (),
) -> int:
    """Gives the exit status. `run` is train, sweep or none."""
    config = load(file, overrides)
    command = _command(config, run, detach, fetch)
    if command == "sweep":
        Space(config)  # Checks each swept value.
    rooted, address = rooted_paths(file, overrides), jobs_address(address)
    if fetch:
        check_destination(fetch / config.name)
    status = 0
    if command == "none":
        api = JobsApi(address)
    else:
        inputs = gather_inputs(config, rooted, shared, send_env)
        package = build_package(inputs.config, inputs.uploads)
        api = JobsApi(address)
        _compare_versions(api)
        job = _start_or_join(api, command, inputs, package)
        stopping = f"To stop it: ray job stop --address {address} {job}"
        if detach:
            events.say(f"The same command without --detach follows it.\n{stopping}")
            return 0
        try:
            status = follow(api, job)
        except KeyboardInterrupt:
            events.say(f"\nThe job goes on, and the same command follows it again.\n{stopping}")
            raise
    if fetch and status != 2:
        try:
            output = cluster_output(config, rooted)
            fetch_run(api, output, config.name, fetch / config.name)
        except RunFailed as error:
            events.say(str(error), "error")
            return status or 1
    return status


def _command(config: Config, run: str | None, detach: bool, fetch: Path | None) -> str:
    sweeps = config.sweep is not None
    if detach and fetch:
        raise InputError("--detach leaves before there are results. Later, use --run none --fetch.")
    if run == "none" and not fetch:
        raise InputError("--run none only fetches, so give --fetch FOLDER.")
    if run == "sweep" and not sweeps:
        raise InputError("--run sweep needs a `sweep` section in the config.")
    return run or ("sweep" if sweeps else "train")


def _compare_versions(api: JobsApi) -> None:
    with suppress(metadata.PackageNotFoundError):
        ours = metadata.version("ray")
        if ours.split(".")[:2] != api.ray_version.split(".")[:2]:
            events.warn(
                f"The cluster runs Ray {api.ray_version}, and this raysft is installed with {ours}. "
                "If the job fails, build the cluster's image from this version."
            )


def _start_or_join(api: JobsApi, command: str, inputs: Inputs, package: bytes) -> str:
    name = inputs.config["name"]
    labels = {
        "raysft_run": _digest(f"{inputs.config['output']}/{name}".encode()),
        "raysft_job": _digest(command.encode() + package),
    }
    for live in api.live_jobs():
        theirs, job = live.get("metadata") or {}, live["submission_id"]
        if theirs.get("raysft_run") != labels["raysft_run"]:
            continue
        if theirs.get("raysft_job") != labels["raysft_job"]:
            raise InputError(
                f"Job {job} is running {name} from another config, data or raysft. Choose another "
                f"name, or first stop it: ray job stop --address {api.address} {job}"
            )
        events.say(f"Job {job} is already running this.", "strong")
        return str(job)
    for upload in inputs.uploads:
        events.say(f"Uploading {upload.key}: {upload.path} ({size_text(upload.size)})")
        if list(upload.files.values()) != [upload.path]:
            for file in upload.files:
                events.say(f"  {file.split('/', 2)[2]}")
    for key, path in dict.fromkeys(inputs.on_cluster):
        events.say(f"Taken to be on the cluster, {key}: {path}")
    stem = re.sub(r"[^A-Za-z0-9]+", "-", name).strip("-")[:40] or "run"
    job = api.start(
        {
            "submission_id": f"{stem}-{secrets.token_hex(4)}",
            "entrypoint": f"python -m orchestrator {command} {CONFIG_FILE}",
            "runtime_env": {
                "working_dir": api.upload(package),
                "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)},
            },
            "metadata": labels,
        }
    )
    events.say(f"Submitted job {job} to {api.address}: {command} {name}", "strong")
    return str(job)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
