"""The `raysft` command."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator import api
from orchestrator.errors import InputError, RunFailed

app = typer.Typer(
    help="Fine-tune language models on Ray: from chat data to a blind-tested adapter.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="The YAML config.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as train.lr=1e-4."),
]
Verbose = Annotated[bool, typer.Option("--verbose", "-v", help="Show the libraries' own output.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document and nothing else.")]


@app.command()
def train(
    config: ConfigFile,
    overrides: Overrides = None,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Try it here, on a shrunken model.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Train, or resume, and blind-test the best step."""
    (api.rehearse if rehearse else api.train)(config, overrides or (), verbose=verbose)


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    cluster: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Ray launcher or KubeRay file.")
    ] = None,
    gpu_memory: Annotated[float | None, typer.Option(metavar="GIB", help="Of one GPU.")] = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="8 unless given.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show ranks, groups, memory and traffic, from the model's config.json alone."""
    from orchestrator.terminal import Terminal

    loaded = api.load_config(config, overrides or ())
    terminal = Terminal(to_stderr=as_json)
    from orchestrator.planning.command import describe_hardware, plan_config
    from orchestrator.planning.display import show_plan

    planned = plan_config(loaded, describe_hardware(cluster, gpu_memory, gpus_per_node), terminal)
    if as_json:
        _print_json(planned.summary())
    else:
        show_plan(planned, terminal)


@app.command()
def data(
    config: ConfigFile,
    overrides: Overrides = None,
    samples: Annotated[int, typer.Option(min=0, help="Rows to show with their mask.")] = 2,
    as_json: AsJson = False,
) -> None:
    """Show counts, problems, and sample rows with the loss mask coloured."""
    from orchestrator.terminal import Terminal

    loaded = api.load_config(config, overrides or ())
    terminal = Terminal(to_stderr=as_json)
    from orchestrator.data.display import show_data
    from orchestrator.data.preparation import prepare_data
    from orchestrator.model import open_model

    model = open_model(loaded, terminal)
    prepared = prepare_data(loaded, model, terminal)
    if as_json:
        _print_json(prepared.summary())
    else:
        show_data(prepared, model.template, samples, terminal)


@app.command("eval")
def evaluate(
    run: RunPath,
    overrides: Overrides = None,
    test: Annotated[Path | None, typer.Option("--data", help="Another test file.")] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Blind-test a run again: base against adapter."""
    from orchestrator.terminal import Terminal

    terminal = Terminal(verbose=verbose, to_stderr=as_json)
    from orchestrator.run.evaluation import evaluate_run

    chosen = [] if test is None else [f"data.test={test.absolute()}"]
    scores = evaluate_run(run, [*(overrides or ()), *chosen], terminal)
    if as_json:
        _print_json(scores)


def _print_json(document: Any) -> None:
    print(json.dumps(document, indent=2))


def main() -> None:
    # Schedulers ask a job to end with SIGTERM; it should end as tidily as on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="raysft")
    except (InputError, RunFailed) as error:
        from orchestrator.terminal import Terminal

        Terminal(to_stderr=True).error(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
