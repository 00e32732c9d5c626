"""Arguments that several commands take."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from orchestrator.config.schema import Config
    from orchestrator.pool.protocol import NewPool

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML config.")]
RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A run's folder or URI.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as train.lr=1e-4."),
]
TestOverrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as blind_test.workers=2."),
]
Replace = Annotated[
    bool,
    typer.Option(
        "--replace", help="Start over. The run of this name is kept until the new one has finished."
    ),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the libraries' own output.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


def loaded_config(file: Path, overrides: list[str] | None) -> "Config":
    from orchestrator.config.loading import load

    return load(file, overrides or ())


def pool_of(context: typer.Context) -> "NewPool":
    """Ray's, unless whoever called `main` has brought another."""
    from orchestrator.pool.pool import Pool

    return context.obj or Pool


def print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


MaxNewTokens = Annotated[int, typer.Option(min=1, metavar="N", help="In an answer.")]
Temperature = Annotated[float, typer.Option(metavar="T", help="0 takes the likeliest token.")]
TopP = Annotated[
    float, typer.Option(metavar="P", help="Draw from the likeliest tokens that add up to this.")
]
TopK = Annotated[int | None, typer.Option(metavar="K", help="Draw from this many tokens.")]
Seed = Annotated[int, typer.Option(metavar="N", help="Decides the draws.")]
