"""What `--help` shows beyond each command's own words. A test runs the examples."""

from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup

EXAMPLES = {
    "data": "raysft data job.yaml --samples 5",
    "plan": "raysft plan job.yaml --gpu-memory 24",
    "import": "raysft import axolotl.yaml > imported.yaml",
    "schema": "raysft schema > raysft.schema.json",
    "train": "raysft train job.yaml name=slower train.lr=2e-4",
    "sweep": "raysft sweep job.yaml name=search sweep.trials=4",
    "submit": "raysft submit job.yaml --address http://127.0.0.1:8265 --fetch runs",
    "doctor": "raysft doctor job.yaml",
    "netbench": "raysft netbench --workers 2",
    "runs": "raysft runs runs",
    "report": "raysft report runs/job --share",
    "eval": "raysft eval runs/job --data test.jsonl blind_test.max_new_tokens=16",
    "chat": "raysft chat runs/job --base",
    "predict": "raysft predict runs/job test.jsonl --max-new-tokens 16",
    "export": "raysft export runs/job --merge",
    "clean": "raysft clean runs --dry-run",
}


def _without_types(parameters: list[Any]) -> list[Any]:
    """Typer would write <bool> after a flag, which takes no value, and <str> after a named argument."""
    for parameter in parameters:
        if isinstance(parameter, TyperArgument) or parameter.is_flag:
            parameter.display_type_rich = lambda ctx: None
    return parameters


class Command(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))


class Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _without_types(super().get_params(ctx))
