"""`raysft import`."""

import sys
from typing import Annotated

import typer

from orchestrator.cli.terminal import showing


def import_config(
    file: Annotated[
        str,
        typer.Argument(
            metavar="FILE", help="A YAML, a shell script, a command in quotes, or - for stdin."
        ),
    ],
    workers: Annotated[
        int | None,
        typer.Option(
            min=1, max=4096, metavar="N", help="The GPUs that it ran on, if FILE does not say."
        ),
    ] = None,
) -> None:
    """Print the config for a job of Axolotl, LLaMA-Factory or ms-swift. Nothing in it is run."""
    from orchestrator.importers.translation import import_job

    with showing(to_stderr=True) as terminal:
        imported = import_job(file, workers)
        if sys.stdout.isatty() and sys.stderr.isatty():  # One screen needs the report once.
            print(imported.config)
        else:
            sys.stdout.buffer.write(imported.with_comments().encode())
            sys.stdout.flush()
        for line in imported.report:
            terminal.say(line, "bold" if line.startswith(("Imported", "Not carried")) else "")
