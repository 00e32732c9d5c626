"""`raysft report`: which page to draw, and where it goes."""

from collections.abc import Sequence
from pathlib import Path

from orchestrator import events
from orchestrator.errors import InputError, first_line
from orchestrator.files.atomic import write_atomically
from orchestrator.reporting.reading import Run, Sweep, read_folder
from orchestrator.reporting.sharing import shared

MOST_COMPARED = 50


def make_report(folders: Sequence[Path], to: Path | None = None, *, share: bool = False) -> Path:
    folders = list({folder.resolve(): folder for folder in folders}.values())
    if not 1 <= len(folders) <= MOST_COMPARED:
        raise InputError(f"Name from 1 to {MOST_COMPARED} runs, not {len(folders)}.")
    ending = "-shared.html" if share else ".html"
    name = f"report{ending}" if len(folders) == 1 else f"comparison{ending}"
    if to is None:
        to = folders[0] / name if len(folders) == 1 else Path(name)
    elif to.is_dir():
        to = to / name
    elif to.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--to: {to} should be a folder that exists, or end in .html.")
    subjects = [read_folder(folder) for folder in folders]
    page = _page(shared(subjects) if share else subjects, share)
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


def _page(subjects: Sequence[Run | Sweep], share: bool) -> str:
    from orchestrator.reporting import pages

    if len(subjects) > 1:
        return pages.comparison_page([_as_run(subject) for subject in subjects], share)
    if isinstance(subject := subjects[0], Sweep):
        return pages.sweep_page(subject, share)
    return pages.run_page(subject, share)


def _as_run(subject: Run | Sweep) -> Run:
    if isinstance(subject, Run):
        return subject
    if subject.winner is None:
        raise InputError(
            f"The sweep {subject.record.name} has no winner to compare. Name its trials' folders."
        )
    return subject.winner
