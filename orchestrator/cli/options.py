"""Arguments that several commands take."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from orchestrator.config.schema import Config

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML config.")]
RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URI.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as train.lr=1e-4."),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the libraries' own output.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


def loaded_config(file: Path, overrides: list[str] | None) -> "Config":
    from orchestrator.config.loading import load

    return load(file, overrides or ())


@contextmanager
def stdout_reserved(as_json: bool) -> Iterator[None]:
    """With --json, what Ray, a user's code or its child processes print within goes to stderr."""
    if not as_json:
        yield
        return
    stdout = os.dup(1)
    try:
        os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))
