"""Shows a job's log until it ends, through a tunnel that may drop."""

import time
from collections.abc import Iterator

import tenacity

from orchestrator import events
from orchestrator.errors import RunFailed
from orchestrator.submitting.jobs_api import ENDED, JobsApi, Unreachable

POLL_SECONDS, PATIENCE_SECONDS = 1.0, 600
# Ray sends the whole log each time, so a long one is asked for less often.
CHARACTERS_PER_SECOND = 100_000
RAYS_OWN_LINES = ("Running entrypoint for job ", "Runtime env is setting up")


def log_lines(api: JobsApi, job: str) -> Iterator[str]:
    """Each line once, as it is completed."""
    shown = 0
    while True:
        ended, log = _look(api, job)
        end = len(log) if ended else log.rfind("\n") + 1
        if end > shown:
            lines = log[shown:end].removesuffix("\n").split("\n")
            yield from (line for line in lines if not any(own in line for own in RAYS_OWN_LINES))
            shown = end
        if ended:
            return
        time.sleep(max(POLL_SECONDS, shown / CHARACTERS_PER_SECOND))


def _look(api: JobsApi, job: str) -> tuple[bool, str]:
    """Whether the job has ended, and its log. In that order, so that an ended job's log is whole."""

    def say_once(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            events.say(f"{state.outcome.exception()} The job goes on; trying again.", "caution")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Unreachable),
        wait=tenacity.wait_fixed(POLL_SECONDS),
        stop=tenacity.stop_after_delay(PATIENCE_SECONDS),
        before_sleep=say_once,
        reraise=True,
    )
    try:
        return retrying(lambda: (api.details(job)["status"] in ENDED, api.log(job)))
    except Unreachable as error:
        raise RunFailed(
            f"{error} Job {job} may still be running; the same command follows it again."
        ) from None


def follow(api: JobsApi, job: str) -> int:
    """Gives the job's exit status."""
    for line in log_lines(api, job):
        events.say(line)
    details = api.details(job)
    code = details.get("driver_exit_code")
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
