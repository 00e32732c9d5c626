"""The commands that check a cluster."""

from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli.command import running
from orchestrator.cli.options import AsJson, Overrides, Verbose, loaded_config, pool_of, print_json
from orchestrator.errors import InputError, RunFailed
from trainers.distributed.transport import SETTINGS

OptionalConfig = Annotated[
    Path | None,
    typer.Argument(metavar="[CONFIG]", help="Its output, labels, network and env are used."),
]


def doctor(
    config: OptionalConfig = None,
    overrides: Overrides = None,
    wait_minutes: Annotated[
        float | None,
        typer.Option(
            min=0,
            max=24 * 60,
            metavar="N",
            help="For a node of each kind to start; by default parallel.wait_minutes. 0 starts none.",
        ),
    ] = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Check each kind of node: GPUs, imports, memory, disk, storage, RDMA, a small collective."""
    loaded = loaded_config(config, overrides) if config else None
    with running(verbose=verbose, as_json=as_json) as terminal:
        from orchestrator.cli.display.diagnosis import show_examination
        from orchestrator.diagnosis.doctor import examine

        found = examine(loaded, wait_minutes)
    if as_json:
        print_json(found)
    else:
        show_examination(found, terminal)
    if found["problems"]:
        raise RunFailed("\n".join(found["problems"]))


def netbench(
    context: typer.Context,
    config: OptionalConfig = None,
    overrides: Overrides = None,
    workers: Annotated[
        str | None, typer.Option(metavar="N,...", help="Worker counts to compare.")
    ] = None,
    network: Annotated[
        str | None, typer.Option(metavar="NAME,...", help="auto, tcp or rdma.")
    ] = None,
    train: Annotated[bool, typer.Option("--train", help="Time CONFIG's step instead.")] = False,
    largest: Annotated[
        int, typer.Option(min=1, max=8192, metavar="MIB", help="The largest message.")
    ] = 64,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Measure all-reduce and all-to-all, within nodes and across them."""
    loaded = loaded_config(config, overrides) if config else None
    network = network or (loaded.network if loaded else "auto")
    networks = [name.strip() for name in network.split(",")]
    counts = [count.strip() for count in workers.split(",")] if workers else []
    if not set(networks) <= set(SETTINGS):
        raise InputError(f"--network takes {', '.join(SETTINGS)}, as in --network tcp,rdma.")
    if not all(count.isdecimal() and len(count) < 5 and int(count) for count in counts):
        raise InputError("--workers takes whole numbers from 1, as in --workers 8,16.")
    if train and loaded is None:
        raise InputError("--train times a config. Name one.")
    sizes = [int(count) for count in counts]
    with running(verbose=verbose, as_json=as_json) as terminal:
        from orchestrator.cli.display.diagnosis import show_links, show_scaling
        from orchestrator.workflows.netbench import measure_collectives, measure_training

        if train and loaded:
            lines = measure_training(loaded, sizes, networks, pool_of(context))
        else:
            lines = measure_collectives(loaded, sizes, networks, largest)
    if as_json:
        print_json({"training" if train else "collectives": lines, "warnings": terminal.warnings})
    else:
        (show_scaling if train else show_links)(lines, terminal)
