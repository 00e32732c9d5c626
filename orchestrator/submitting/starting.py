"""Starts a job on the cluster, unless the same job is running there already."""

import hashlib
import re
import secrets

from orchestrator import events
from orchestrator.errors import InputError
from orchestrator.submitting.inputs import Inputs
from orchestrator.submitting.jobs_api import JobsApi
from orchestrator.submitting.package import CONFIG_FILE
from orchestrator.versions import versions
from orchestrator.wording import size_text

# Ray kills a stopped job after 3 s, which is too soon to finish a step and save.
STOP_SECONDS = 300


def start_or_join(
    api: JobsApi, command: str, inputs: Inputs, package: bytes, *, replace: bool = False
) -> str:
    ours = versions().get("ray", api.ray_version)
    if ours.split(".")[:2] != api.ray_version.split(".")[:2]:
        events.warn(
            f"The cluster runs Ray {api.ray_version}, and this raysft is installed with {ours}. "
            "If the job fails, build the cluster's image from this version."
        )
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
                f"name, or first stop it: {stop_command(api, job)}"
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
            "entrypoint": f"python -m orchestrator {command} {CONFIG_FILE}"
            + " --replace" * replace,
            "runtime_env": {
                "working_dir": api.upload(package),
                "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)},
            },
            "metadata": labels,
        }
    )
    events.say(f"Submitted job {job} to {api.address}: {command} {name}", "strong")
    return job


def stop_command(api: JobsApi, job: str) -> str:
    return f"ray job stop --address {api.address} {job}"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
