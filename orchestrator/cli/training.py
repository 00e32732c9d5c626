"""The commands that plan, train and test."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.command import running
from orchestrator.cli.options import (
    AsJson,
    ConfigFile,
    Overrides,
    Replace,
    RunPath,
    TestOverrides,
    Verbose,
    loaded_config,
    pool_of,
    print_json,
)
from orchestrator.errors import InputError


def train(
    context: typer.Context,
    config: ConfigFile,
    overrides: Overrides = None,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Try it here, on a shrunken model.")
    ] = False,
    replace: Replace = False,
    verbose: Verbose = False,
) -> None:
    """Train, or resume, and blind-test the best step."""
    loaded = loaded_config(config, overrides)
    with running(verbose=verbose):
        from orchestrator.workflows import rehearse as rehearsal
        from orchestrator.workflows.start_over import starting_over
        from orchestrator.workflows.train import train_run

        run = partial(rehearsal.rehearse if rehearse else train_run, loaded, pool_of(context))
        starting_over(loaded, run) if replace and not rehearse else run()


def sweep(
    config: ConfigFile,
    overrides: Overrides = None,
    replace: Replace = False,
    verbose: Verbose = False,
) -> None:
    """Search the learning rate and rank, or sweep.space, for the best adapter, and blind-test it."""
    from orchestrator.cli.display.sweep import SweepView
    from orchestrator.tuning.space import Space

    space = Space(loaded_config(config, overrides))
    with running(SweepView, verbose=verbose):
        from orchestrator.workflows.start_over import starting_over
        from orchestrator.workflows.sweep import run_sweep

        starting_over(space, partial(run_sweep, space)) if replace else run_sweep(space)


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
    loaded = loaded_config(config, overrides)
    with running(as_json=as_json) as terminal:
        from orchestrator.cli.display.plan import show_plan
        from orchestrator.workflows.plan import describe_hardware, plan_config

        planned = plan_config(loaded, describe_hardware(cluster, gpu_memory, gpus_per_node), gpus)
    if as_json:
        print_json(planned.summary())
    else:
        show_plan(planned, terminal)


def evaluate(
    context: typer.Context,
    run: RunPath,
    overrides: TestOverrides = None,
    test: Annotated[
        str | None, typer.Option("--data", metavar="FILE", help="Another test file.")
    ] = None,
    endpoint: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Test an OpenAI-compatible server against the run."),
    ] = None,
    served_model: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its name for the model, if it has several.")
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Blind-test a run again: base against adapter."""
    chosen = [] if test is None else [f"data.test={json.dumps(test, ensure_ascii=False)}"]
    if served_model and not endpoint:
        raise InputError("--served-model names a server's model. Give --endpoint URL too.")
    with running(verbose=verbose, as_json=as_json):
        from orchestrator.workflows.evaluate import evaluate_run
        from orchestrator.workflows.evaluate_served import evaluate_served

        given, pool = [*(overrides or ()), *chosen], pool_of(context)
        served = evaluate_served(run, given, endpoint, served_model, pool) if endpoint else None
        scores = served or evaluate_run(run, given, pool)
    if as_json:
        print_json(scores.document())
    if served and not served.passed:
        raise typer.Exit(1)
