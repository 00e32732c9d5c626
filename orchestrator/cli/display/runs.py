"""The table of `raysft runs`."""

from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from orchestrator.cli.terminal import Terminal
from orchestrator.evaluation.metrics import metric
from orchestrator.wording import printable

COLOURS = {"finished": "green", "running": "cyan", "failed": "red", "killed": "red"}


def show_runs(runs: list[dict[str, Any]], output: Path, terminal: Terminal) -> None:
    if not runs:
        terminal.say(f"{output} holds no runs.")
        return
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("run", "status", "model", "steps", "best loss", "blind test"):
        number = heading in ("steps", "best loss")
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    for run in runs:
        steps = (
            "" if run["planned_steps"] is None else f"{run['last_step']:,}/{run['planned_steps']:,}"
        )
        score = f"no verdict, {run['seen_rows']:,} rows seen" if run["seen_rows"] else ""
        if blind := run["blind_score"]:
            style = metric(blind["metric"]).format
            score = f"{blind['base']:{style}} to {blind['adapter']:{style}} {blind['metric']}"
            if leaked := blind.get("leaked_rows"):
                score += f", with {leaked:,} trained rows"
        table.add_row(
            Text(printable(run["name"])),
            Text(printable(run["status"]), COLOURS.get(run["status"], "yellow")),
            Text(printable(Path(run["model"] or "").name)),
            steps if run["trial_count"] is None else f"{run['trial_count']:,} trials",
            f"{run['best']['val_loss']:.4f}" if run["best"] else "",
            Text(printable(score)),
        )
    terminal.show(table)
