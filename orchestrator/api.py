"""What the commands do, for Python. Heavy libraries load at the first call, not at import."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from orchestrator.config.schema import Config

    ConfigSource = str | PathLike[str] | Mapping[str, Any] | Config
Overrides = Sequence[str] | Mapping[str, Any]


def load_config(source: "ConfigSource", overrides: Overrides = ()) -> "Config":
    """Checks a YAML file or a mapping. Overrides are `["train.lr=1e-4"]` or `{"train.lr": 1e-4}`."""
    from orchestrator.config.loading import load

    return load(source, overrides)


def train(
    source: "ConfigSource", overrides: Overrides = (), *, verbose: bool = False
) -> dict[str, Any]:
    """Trains, or resumes, and returns the run's record."""
    config = load_config(source, overrides)
    terminal = _terminal(verbose)
    from orchestrator.run.training import train_run

    return train_run(config, terminal)


def inspect_data(source: "ConfigSource", overrides: Overrides = ()) -> dict[str, Any]:
    """Prepares the data and returns each split's counts, as `raysft data --json` prints them."""
    config = load_config(source, overrides)
    terminal = _terminal(verbose=False)
    from orchestrator.data.preparation import prepare_data
    from orchestrator.model import open_model

    return prepare_data(config, open_model(config.model, terminal), terminal).summary()


def evaluate(
    run: str | PathLike[str], overrides: Overrides = (), *, verbose: bool = False
) -> dict[str, Any]:
    """Blind-tests a run again, on `data.test` if that is overridden, and returns the scores."""
    terminal = _terminal(verbose)
    from orchestrator.run.evaluation import evaluate_run

    return evaluate_run(Path(run), overrides, terminal)


def _terminal(verbose: bool) -> Any:
    from orchestrator.terminal import Terminal

    return Terminal(verbose=verbose)
