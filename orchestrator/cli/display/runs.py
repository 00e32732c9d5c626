"""The table of `raysft runs`."""

from pathlib import Path
from typing import Any

from rich.text import Text

from orchestrator.cli.terminal import Terminal
from orchestrator.evaluation.metrics import label_of, metric

COLOURS = {"finished": "green", "running": "cyan", "failed": "red", "killed": "red"}


def show_runs(runs: list[dict[str, Any]], output: Path, terminal: Terminal) -> None:
    if runs:
        headings = "run", "status", "model", "steps", "best loss", "blind test"
        terminal.table(headings, map(_cells, runs), left=(0, 1, 2, 5), compact=True)
    else:
        terminal.say(f"{output} holds no runs.")


def _cells(run: dict[str, Any]) -> tuple[object, ...]:
    status = Text(run["status"], COLOURS.get(run["status"], "yellow"))
    steps = "" if run["planned_steps"] is None else f"{run['last_step']:,}/{run['planned_steps']:,}"
    if run["trial_count"] is not None:
        steps = f"{run['trial_count']:,} trials"
    loss = f"{run['best']['val_loss']:.4f}" if run["best"] else ""
    score = f"no verdict, {run['seen_rows']:,} rows seen" if run["seen_rows"] else ""
    if blind := run["blind_score"]:
        style = metric(blind["metric"]).format
        score = f"{blind['base']:{style}} to {blind['adapter']:{style}} {label_of(blind['metric'])}"
        if leaked := blind.get("leaked_rows"):
            score += f", with {leaked:,} trained rows"
    return run["name"], status, Path(run["model"] or "").name, steps, loss, score
