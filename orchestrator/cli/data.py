"""`raysft data`."""

from typing import Annotated

import typer

from orchestrator.cli.command import running
from orchestrator.cli.options import AsJson, ConfigFile, Overrides, loaded_config, print_json


def data(
    config: ConfigFile,
    overrides: Overrides = None,
    samples: Annotated[
        int, typer.Option(min=0, metavar="N", help="Rows to show with their mask.")
    ] = 2,
    as_json: AsJson = False,
) -> None:
    """Show counts, problems, an audit, and sample rows with the loss mask coloured."""
    loaded = loaded_config(config, overrides)
    with running(as_json=as_json) as terminal:
        from orchestrator.cli.display.data import show_data
        from orchestrator.data.preparation import inspected
        from orchestrator.training.starting import open_start

        opened = open_start(loaded)
        prepared = inspected(opened.config, model := opened.model)
    if as_json:
        print_json(prepared.summary())
    else:
        show_data(prepared, model.template, samples, terminal)


def schema() -> None:
    """Print the config's JSON Schema, which gives editors completion and checks."""
    from orchestrator.config.json_schema import config_schema

    print_json(config_schema())
