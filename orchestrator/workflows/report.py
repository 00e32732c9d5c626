"""`raysft report`: which page to draw, and where it goes."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator import events
from orchestrator.errors import InputError, first_line
from orchestrator.files.atomic import write_atomically
from orchestrator.reporting.reading import read_folder
from orchestrator.reporting.sharing import shared

MOST_COMPARED = 50


def make_report(folders: Sequence[Path], to: Path | None = None, *, share: bool = False) -> Path:
    folders = list({folder.resolve(): folder for folder in folders}.values())
    if not 1 <= len(folders) <= MOST_COMPARED:
        raise InputError(f"Name from 1 to {MOST_COMPARED} runs, not {len(folders)}.")
    to = _destination(folders, to, "-shared.html" if share else ".html")
    subjects = [read_folder(folder) for folder in folders]
    from orchestrator.reporting.pages import page_of  # Matplotlib takes a second to import.

    page = page_of(shared(subjects) if share else subjects, share)
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(to, page)
    except OSError as error:
        raise InputError(
            f"{to} cannot be written ({error.strerror}). Name another place with --to."
        ) from None
    return to


def write_report(folder: Path) -> None:
    """At the end of a run or a sweep, which a page that cannot be drawn must not fail."""
    try:
        events.say(f"Report: {make_report([folder])}")
    except Exception as error:
        events.warn(
            f"The report could not be drawn ({type(error).__name__}: {first_line(error)}). "
            "`raysft report` tries again."
        )


def _destination(folders: Sequence[Path], to: Path | None, ending: str) -> Path:
    default = folders[0] / f"report{ending}" if len(folders) == 1 else Path(f"comparison{ending}")
    if to is None or to.is_dir():
        return default if to is None else to / default.name
    if to.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to: {to} should be a folder that exists, or end in .html.")
    return to
