"""`raysft submit`: check here, run there."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator import events
from orchestrator.config.loading import load
from orchestrator.config.schema import Config
from orchestrator.errors import InputError, RunFailed
from orchestrator.runs.replacing import holds_run
from orchestrator.submitting.fetching import check_destination, fetch_run
from orchestrator.submitting.inputs import cluster_output, gather_inputs, rooted_paths
from orchestrator.submitting.job_logs import follow
from orchestrator.submitting.jobs_api import JobsApi, jobs_address
from orchestrator.submitting.package import build_package
from orchestrator.submitting.starting import start_or_join, stop_command
from orchestrator.tuning.space import Space


def submit_config(
    file: Path,
    overrides: Sequence[str],
    *,
    address: str | None = None,
    run: str | None = None,
    replace: bool = False,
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
    if fetch and replace and holds_run(fetch / config.name):
        raise InputError(
            f"--fetch: {fetch / config.name} holds the run that --replace ends. Move it away, or "
            "name another folder."
        )
    if command == "none":
        api, status = JobsApi(address), 0
    else:
        inputs = gather_inputs(config, rooted, shared, send_env)
        package = build_package(inputs.config, inputs.uploads)
        api = JobsApi(address)
        job = start_or_join(api, command, inputs, package, replace=replace)
        status = _follow(api, job, detach=detach, replace=replace)
    if fetch and status != 2:
        try:
            fetch_run(api, cluster_output(config, rooted), config.name, fetch / config.name)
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
    return run or ("sweep" if sweeps else "train")


def _follow(api: JobsApi, job: str, *, detach: bool, replace: bool) -> int:
    stopping = f"To stop it: {stop_command(api, job)}"
    if detach:
        events.say(
            f"The same command without --detach{' and --replace' * replace} follows it.\n{stopping}"
        )
        return 0
    try:
        return follow(api, job)
    except KeyboardInterrupt:
        again = f"the same command{' without --replace' * replace}"
        events.say(f"\nThe job goes on, and {again} follows it again.\n{stopping}")
        raise
