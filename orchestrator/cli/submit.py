"""The command that sends a job to a cluster."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from orchestrator.cli.options import ConfigFile, Overrides, Replace
from orchestrator.cli.terminal import showing


def submit(
    config: ConfigFile,
    overrides: Overrides = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Ray's dashboard. By default RAY_API_SERVER_ADDRESS, or http://127.0.0.1:8265.",
        ),
    ] = None,
    run: Annotated[
        Literal["train", "sweep", "none"] | None,
        typer.Option(help="By default sweep if the config has one, else train. none only fetches."),
    ] = None,
    replace: Replace = False,
    detach: Annotated[bool, typer.Option("--detach", help="Leave once it is submitted.")] = False,
    fetch: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Copy the run to FOLDER/NAME, without checkpoints."),
    ] = None,
    shared: Annotated[
        list[Path] | None,
        typer.Option(metavar="FOLDER", help="The cluster mounts this too, so it is not uploaded."),
    ] = None,
    send_env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Upload this `env` value, though it may be a secret."),
    ] = None,
) -> None:
    """Run on a cluster, with this raysft and the files that the config names."""
    from orchestrator.workflows.submit import submit_config

    with showing():
        status = submit_config(
            config,
            overrides or (),
            address=address,
            run=run,
            replace=replace,
            detach=detach,
            fetch=fetch,
            shared=shared or (),
            send_env=send_env or (),
        )
        raise typer.Exit(status)
