"""raysft: fine-tune language models on Ray. The names in `__all__` are the public API."""

from orchestrator.api import evaluate, inspect_data, load_config, plan, rehearse, sweep, train
from orchestrator.errors import InputError, RunFailed

__all__ = [
    "InputError",
    "RunFailed",
    "evaluate",
    "inspect_data",
    "load_config",
    "plan",
    "rehearse",
    "sweep",
    "train",
]
