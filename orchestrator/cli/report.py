"""The command that draws runs."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[
        list[Path],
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
    from orchestrator.report.command import make_report
    from orchestrator.terminal import Terminal

    Terminal().say(str(make_report(runs, to, share=share)))
