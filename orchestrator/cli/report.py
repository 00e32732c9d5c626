"""The command that draws runs."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.terminal import showing


def report(
    runs: Annotated[
        list[str],
        typer.Argument(metavar="RUN...", help="A run's or a sweep's folder; several are compared."),
    ],
    to: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="By default RUN/report.html, or comparison.html here."),
    ] = None,
    share: Annotated[
        bool, typer.Option("--share", help="Leave out samples, host names and paths.")
    ] = False,
) -> None:
    """Draw a run or a sweep as one HTML file, or compare runs."""
    from orchestrator.runs.copies import local_run, place_here
    from orchestrator.workflows.report import make_report

    if len(runs) == 1:
        to = to or place_here(runs[0], "report-shared.html" if share else "report.html")
    with showing() as terminal:
        terminal.say(str(make_report([local_run(run) for run in runs], to, share=share)))
