"""report.html: one file that shows a run, a sweep, or runs side by side."""

from pathlib import Path

from orchestrator.errors import first_line
from orchestrator.terminal import Terminal


def write_report(folder: Path, terminal: Terminal) -> None:
    """At the end of a run or a sweep, which a page that cannot be drawn must not fail."""
    try:
        draw_into(folder, terminal)
    except Exception as error:
        terminal.warn(
            f"The report could not be drawn ({type(error).__name__}: {first_line(error)}). "
            "`raysft report` tries again."
        )


def draw_into(folder: Path, terminal: Terminal) -> None:
    """Apart from `write_report`, so that tests of other things can do without it."""
    from orchestrator.report.command import make_report

    terminal.say(f"Report: {make_report([folder])}")
