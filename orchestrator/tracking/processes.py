"""The driver's side: starts a process for each tracker, shows what it says, and ends it."""

import json
import os
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from orchestrator import events
from orchestrator.config.schema import Config
from orchestrator.config.tracking_section import TrackingSection
from orchestrator.errors import InputError
from orchestrator.tracking.trackers import TRACKERS

# How long an ending command waits for a tracker that is getting nowhere.
PATIENCE_SECONDS, INTERRUPTED_SECONDS = 30.0, 3.0


def check_tracking(config: Config) -> None:
    for key in _enabled(config.tracking):
        for module, remedy in TRACKERS[key].requirements(config.tracking).items():
            if find_spec(module) is None:
                raise InputError(f"tracking.{key} needs {module}. {remedy}")
        for name in TRACKERS[key].variables:
            if not os.environ.get(name):
                raise InputError(f"tracking.{key} needs {name}. Export it where the command runs.")


def _enabled(settings: TrackingSection) -> list[str]:
    return [key for key in TRACKERS if getattr(settings, key)]


@contextmanager
def tracked(config: Config, folder: Path) -> Iterator[None]:
    """Tracks the run in `folder`, or the trials of the sweep there as a group.

    What is on disk when the block ends is sent before it returns: the blind test, and for a sweep
    the winner's, if sweep.json names the winner and its record.json stands beside that.
    """
    check_tracking(config)
    with ExitStack() as stack:
        for key in _enabled(config.tracking):
            stack.enter_context(_running(key, config.tracking, folder))
        yield


@contextmanager
def _running(key: str, settings: TrackingSection, folder: Path) -> Iterator[None]:
    tracker, process = TRACKERS[key], _TrackerProcess(key, settings, folder)
    interrupted = False
    try:
        yield
    except KeyboardInterrupt:
        interrupted = True
        raise
    finally:
        if not process.finish(INTERRUPTED_SECONDS if interrupted else PATIENCE_SECONDS):
            events.warn(
                f"{tracker.name} did not take everything, so its curves may stop short. "
                "metrics.jsonl has every step."
            )
            if not interrupted and (fallback := tracker.fallback(settings)):
                _TrackerProcess(key, fallback, folder).finish(PATIENCE_SECONDS)


class _TrackerProcess:
    def __init__(self, key: str, settings: TrackingSection, folder: Path) -> None:
        self._heard = time.monotonic()
        self._process: subprocess.Popen[bytes] | None = None
        arguments = [key, str(folder.absolute()), settings.model_dump_json()]
        try:
            # Its input closes when this process dies, and it then ends by itself.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __package__, *arguments],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        except OSError as error:
            events.warn(f"{TRACKERS[key].name} could not be started ({error.strerror}).")
            return
        self._listener = threading.Thread(target=events.bound(self._listen), daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        assert self._process is not None and self._process.stdout is not None
        passed_on = {""}  # A heartbeat has no text.
        for line in self._process.stdout:
            self._heard = time.monotonic()
            with suppress(ValueError):  # Not ours: something printed as Python started.
                is_warning, text = json.loads(line)
                if text not in passed_on:
                    passed_on.add(text)
                    (events.warn if is_warning else events.say)(text)

    def finish(self, patience: float) -> bool:
        """Whether everything was sent. The wait begins anew with each sign of progress."""
        if (process := self._process) is None:
            return False
        assert process.stdin is not None
        with process:
            try:
                with suppress(BrokenPipeError):
                    process.stdin.write(b"finish\n")
                self._heard = time.monotonic()
                while process.poll() is None and time.monotonic() < self._heard + patience:
                    time.sleep(0.02)
            finally:
                process.kill()
                self._listener.join(1)
        return process.returncode == 0
