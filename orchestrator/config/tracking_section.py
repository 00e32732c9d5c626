"""The `tracking` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator

from orchestrator.config.values import Section

DEFAULT_PROJECT = "raysft"
OTHER_MODE_NAMES = {"cloud": "online", "true": "online", "false": None, "off": None}


def tracker_mode(value: Any) -> Any:
    return OTHER_MODE_NAMES.get(str(value).lower(), value)


def _matching(pattern: str, rule: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"should be {rule}")
        return text

    return AfterValidator(check)


# SwanLab's own rules, so that a name it would refuse costs seconds.
Project = Annotated[str, _matching(r"[\w.+-]{1,100}", "up to 100 of A-Z, a-z, 0-9 and _ - + .")]
Workspace = Annotated[str, _matching(r"[\w-]{1,25}", "up to 25 of A-Z, a-z, 0-9, _ and -")]
Address = Annotated[
    str, _matching(r"https?://([\w.-]+|\[[\w:]+\])(:\d{1,5})?/?", "http(s)://HOST[:PORT]")
]


class TrackingSection(Section):
    tensorboard: bool = False
    """Write TensorBoard's event files, into `tensorboard/` in the run folder."""
    swanlab: Annotated[
        Literal["online", "local", "offline"] | None, BeforeValidator(tracker_mode)
    ] = None
    """SwanLab's mode. Its API key comes from `SWANLAB_API_KEY` or `swanlab login`."""
    wandb: Annotated[Literal["online", "offline"] | None, BeforeValidator(tracker_mode)] = None
    """Send the run to Weights & Biases, or keep it for `wandb sync`. Its key comes from `WANDB_API_KEY` or
    `wandb login`."""
    mlflow: bool = False
    """Send the run to the MLflow server that `MLFLOW_TRACKING_URI` names."""
    project: Project = DEFAULT_PROJECT
    """The project in SwanLab and W&B, and the experiment in MLflow. `WANDB_PROJECT` and
    `MLFLOW_EXPERIMENT_NAME` replace the default."""
    workspace: Workspace | None = None
    """The SwanLab workspace or the W&B entity that owns the project. The default is your own."""
    host: Address | None = None
    """The address of a self-hosted SwanLab. The default is the host that you are logged in to."""

    @property
    def chosen_project(self) -> str | None:
        return None if self.project == DEFAULT_PROJECT else self.project
