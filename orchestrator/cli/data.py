"""`raysft data`."""

from typing import Annotated

import typer

from orchestrator.cli.options import (
    AsJson,
    ConfigFile,
    Overrides,
    loaded_config,
    print_json,
    stdout_reserved,
)


def data(
    config: ConfigFile,
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option(min=0, help="Rows to show with their mask.")] = 2,
    as_json: AsJson = False,
) -> None:
    """Show counts, problems, an audit, and sample rows with the loss mask coloured."""
    from orchestrator.cli.terminal import showing

    loaded = loaded_config(config, overrides)
    with showing(to_stderr=as_json) as terminal:
        from orchestrator.cli.display.data import show_data
        from orchestrator.data.preparation import inspected
        from orchestrator.models.model import open_model

        with stdout_reserved(as_json):
            model = open_model(loaded)
            prepared = inspected(loaded, model)
        if as_json:
            print_json(prepared.summary())
        else:
            show_data(prepared, model.template, samples, terminal)
