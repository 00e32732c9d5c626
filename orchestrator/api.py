"""What the commands do, for Python. Heavy libraries load at the first call, not at import."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.config.schema import Config

    ConfigSource = str | PathLike[str] | Mapping[str, Any] | Config
Overrides = Sequence[str] | Mapping[str, Any]


def load_config(config: "ConfigSource", overrides: Overrides = ()) -> "Config":
    """Checks a YAML file or a mapping. Overrides are `["train.lr=1e-4"]` or `{"train.lr": 1e-4}`."""
    from orchestrator.config.loading import load

    return load(config, overrides)


def train(
    config: "ConfigSource",
    overrides: Overrides = (),
    *,
    replace: bool = False,
    verbose: bool = False,
) -> dict[str, Any]:
    """Trains, or resumes, and returns the run's record. With `replace`, it starts over."""
    config = load_config(config, overrides)
    with _running(verbose=verbose):
        from orchestrator.workflows.start_over import starting_over
        from orchestrator.workflows.train import train_run

        run = partial(train_run, config)
        return (starting_over(config, run) if replace else run()).document()


def sweep(
    config: "ConfigSource",
    overrides: Overrides = (),
    *,
    replace: bool = False,
    verbose: bool = False,
) -> dict[str, Any]:
    """Runs the config's sweep, or goes on with it, and returns what sweep.json holds."""
    from orchestrator.cli.display.sweep import SweepView
    from orchestrator.tuning.space import Space

    space = Space(load_config(config, overrides))
    with _running(SweepView, verbose=verbose):
        from orchestrator.workflows.start_over import starting_over
        from orchestrator.workflows.sweep import run_sweep

        run = partial(run_sweep, space)
        return (starting_over(space, run) if replace else run()).document()


def rehearse(
    config: "ConfigSource", overrides: Overrides = (), *, verbose: bool = False
) -> dict[str, Any]:
    """Runs the config here on a shrunken model, and returns what that proved and what it did not."""
    config = load_config(config, overrides)
    with _running(verbose=verbose):
        from orchestrator.workflows.rehearse import rehearse as run_rehearsal

        return run_rehearsal(config)


def plan(
    config: "ConfigSource",
    overrides: Overrides = (),
    *,
    cluster: str | PathLike[str] | None = None,
    gpu_memory: float | None = None,
    gpus_per_node: int | None = None,
    gpus: int | None = None,
) -> dict[str, Any]:
    """What `raysft plan --json` prints."""
    config = load_config(config, overrides)
    with _running():
        from orchestrator.workflows.plan import describe_hardware, plan_config

        hardware = describe_hardware(
            None if cluster is None else Path(cluster), gpu_memory, gpus_per_node
        )
        return plan_config(config, hardware, gpus).summary()


def inspect_data(config: "ConfigSource", overrides: Overrides = ()) -> dict[str, Any]:
    """Prepares the data and returns each split's counts, as `raysft data --json` prints them."""
    config = load_config(config, overrides)
    with _running():
        from orchestrator.data.preparation import inspected
        from orchestrator.training.starting import open_start

        opened = open_start(config)
        return inspected(opened.config, opened.model).summary()


def evaluate(
    run: str | PathLike[str],
    overrides: Overrides = (),
    *,
    endpoint: str | None = None,
    served_model: str | None = None,
    verbose: bool = False,
) -> dict[str, Any]:
    """Blind-tests a run again, on `data.test` if that is overridden, and returns the scores.

    With `endpoint`, it tests that server against the run, and returns what served.json holds.
    """
    with _running(verbose=verbose):
        from orchestrator.workflows.evaluate import evaluate_run
        from orchestrator.workflows.evaluate_served import evaluate_served

        if endpoint:
            return evaluate_served(run, overrides, endpoint, served_model).document()
        return evaluate_run(run, overrides).document()


def _running(*views: Any, verbose: bool = False) -> AbstractContextManager[object]:
    """A program's call runs, and is shown, as the command would be."""
    from orchestrator.cli.command import running

    return running(*views, verbose=verbose)
