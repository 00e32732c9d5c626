"""A tracker's process. Its arguments are the tracker's key, the folder and the `tracking` section.

A line on its input asks it to send what is left and end; the end of its input means that the driver
has died. Each line of its output is an event.
"""

import json
import os
import re
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from orchestrator import events
from orchestrator.config.redaction import scrubbed
from orchestrator.config.tracking_section import TrackingSection
from orchestrator.errors import first_line
from orchestrator.tracking.trackers import TRACKERS
from orchestrator.tracking.uploader import Uploader

POLL_SECONDS, ORPHAN_SECONDS, RETRY_SECONDS = 1.0, 2.0, 15.0
CREDENTIAL = re.compile(r"(WANDB|MLFLOW|DATABRICKS)_\w*(KEY|TOKEN|PASSWORD|SECRET)")
# It would make each try's warning a new one.
ADDRESS_OF_OBJECT = re.compile(r" at 0x[0-9a-f]+")


def _watch_driver(ending: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 64):
        ending.set()
    ending.set()
    time.sleep(ORPHAN_SECONDS)
    os._exit(1)


def main(key: str, folder: Path, settings: TrackingSection) -> int:
    # The driver's pipe is for our lines alone; what the libraries print goes nowhere.
    to_driver = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def pass_on(event: object) -> None:
        line = json.dumps([isinstance(event, events.Warned), getattr(event, "text", "")])
        with suppress(BrokenPipeError):
            os.write(to_driver, f"{line}\n".encode())

    ending = threading.Event()
    threading.Thread(target=_watch_driver, args=(ending,), daemon=True).start()
    with events.listening(pass_on):
        while not _followed(key, folder, settings, ending):
            if not TRACKERS[key].tries_again or ending.wait(RETRY_SECONDS):
                return 1
    return 0


def _followed(key: str, folder: Path, settings: TrackingSection, ending: threading.Event) -> bool:
    """Whether it took everything, to the end."""
    tracker = TRACKERS[key]
    try:
        uploader = Uploader(tracker(settings, folder))
        while not ending.is_set():
            uploader.catch_up()
            ending.wait(POLL_SECONDS)
        uploader.finish()
    except Exception as error:
        cause = scrubbed(f"{type(error).__name__}: {first_line(error)}", _credentials())
        state = "is failing, and will be tried again" if tracker.tries_again else "has stopped"
        events.warn(f"{tracker.name} {state}: {ADDRESS_OF_OBJECT.sub('', cause)}")
        return False
    return True


def _credentials() -> dict[str, str]:
    """A server may repeat what it was sent."""
    return {name: value for name, value in os.environ.items() if CREDENTIAL.fullmatch(name)}


# At once: a tracker's own threads may never end.
os._exit(main(sys.argv[1], Path(sys.argv[2]), TrackingSection.model_validate_json(sys.argv[3])))
