"""Shows a job's log until it ends, through a tunnel that may drop."""

import time
from collections.abc import Iterator
from typing import Any

from orchestrator import events
from orchestrator.errors import RunFailed
from orchestrator.submitting.jobs_api import ENDED, JobsApi, Unreachable

POLL_SECONDS, PATIENCE_SECONDS = 1.0, 600
# Ray sends the whole log each time, so a long one is asked for less often.
CHARACTERS_PER_SECOND = 100_000
RAYS_OWN_LINES = ("Running entrypoint for job ", "Runtime env is setting up")


def log_lines(api: JobsApi, job: str) -> Iterator[str]:
    """Each line once, as it is completed."""
    shown, lost_at = 0, None
    while True:
        try:
            # The status comes first, so that the log of a job that has ended is whole.
            ended = api.details(job)["status"] in ENDED
            log = api.log(job)
        except Unreachable as error:
            if lost_at is None:
                lost_at = time.monotonic()
                events.say(f"{error} The job goes on; trying again.", "caution")
            if time.monotonic() - lost_at > PATIENCE_SECONDS:
                raise RunFailed(
                    f"{error} Job {job} may still be running; the same command follows it again."
                ) from None
        else:
            lost_at = None
            end = len(log) if ended else log.rfind("\n") + 1
            if end > shown:
                lines = log[shown:end].removesuffix("\n").split("\n")
                yield from (
                    line for line in lines if not any(own in line for own in RAYS_OWN_LINES)
                )
                shown = end
            if ended:
                return
        time.sleep(max(POLL_SECONDS, shown / CHARACTERS_PER_SECOND))


def follow(api: JobsApi, job: str) -> int:
    """Gives the job's exit status."""
    for line in log_lines(api, job):
        events.say(line)
    return _exit_status(api.details(job))


def _exit_status(details: dict[str, Any]) -> int:
    job, code = details["submission_id"], details.get("driver_exit_code")
    if details["status"] == "SUCCEEDED":
        return 0
    if details["status"] == "STOPPED":
        events.say(f"Job {job} was stopped. The same command resumes it.", "error")
    elif not code:
        events.say(f"Ray could not run job {job}: {details.get('message')}", "error")
    elif code not in (1, 2):  # With those, the log has said why.
        events.say(f"Job {job} ended with status {code}. The same command resumes it.", "error")
    # A negative code is a signal's number; shells add it to 128.
    return 1 if not code else 128 - code if code < 0 else code
