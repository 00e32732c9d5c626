"""The commands that plan, train and test."""

import json
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.options import (
    AsJson,
    ConfigFile,
    Overrides,
    RunPath,
    Verbose,
    loaded_config,
    print_json,
    stdout_reserved,
)


def train(
    config: ConfigFile,
    overrides: Overrides = None,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Try it here, on a shrunken model.")
    ] = False,
    verbose: Verbose = False,
) -> None:
    """Train, or resume, and blind-test the best step."""
    from orchestrator.cli.display.training import RunView
    from orchestrator.cli.terminal import showing

    loaded = loaded_config(config, overrides)
    with showing(RunView, verbose=verbose):
        from orchestrator.workflows import rehearse as rehearsal
        from orchestrator.workflows.train import train_run

        (rehearsal.rehearse if rehearse else train_run)(loaded)


def sweep(config: ConfigFile, overrides: Overrides = None, verbose: Verbose = False) -> None:
    """Search sweep.space for the best adapter, and blind-test it."""
    from orchestrator.cli.display.sweep import SweepView
    from orchestrator.cli.display.training import RunView
    from orchestrator.cli.terminal import showing
    from orchestrator.tuning.space import Space

    space = Space(loaded := loaded_config(config, overrides))
    with showing(RunView, SweepView, verbose=verbose):
        from orchestrator.workflows.sweep import run_sweep

        run_sweep(loaded, space)


def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    cluster: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Ray launcher or KubeRay file.")
    ] = None,
    gpus: Annotated[
        int | None, typer.Option(metavar="N", help="Find the best use of this many GPUs.")
    ] = None,
    gpu_memory: Annotated[float | None, typer.Option(metavar="GIB", help="Of one GPU.")] = None,
    gpus_per_node: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="8 unless given.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show ranks, memory, rough times and what would fit, from the model's config.json alone."""
    from orchestrator.cli.terminal import showing

    loaded = loaded_config(config, overrides)
    with showing(to_stderr=as_json) as terminal:
        from orchestrator.cli.display.plan import show_plan
        from orchestrator.workflows.plan import describe_hardware, plan_config

        hardware = describe_hardware(cluster, gpu_memory, gpus_per_node)
        with stdout_reserved(as_json):
            planned = plan_config(loaded, hardware, gpus)
        if as_json:
            print_json(planned.summary())
        else:
            show_plan(planned, terminal)


def evaluate(
    run: RunPath,
    overrides: Overrides = None,
    test: Annotated[str | None, typer.Option("--data", help="Another test file.")] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Blind-test a run again: base against adapter."""
    from orchestrator.cli.display.training import RunView
    from orchestrator.cli.terminal import showing

    with showing(RunView, verbose=verbose, to_stderr=as_json):
        from orchestrator.workflows.evaluate import evaluate_run

        chosen = [] if test is None else [f"data.test={json.dumps(test, ensure_ascii=False)}"]
        with stdout_reserved(as_json):
            scores = evaluate_run(run, [*(overrides or ()), *chosen])
        if as_json:
            print_json(scores.document())
