"""The leaderboard."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

from rich import box
from rich.live import Live
from rich.table import Table
from rich.text import Text

from orchestrator.terminal import Terminal, printable
from orchestrator.tuning.ledger import Ledger, Trial
from orchestrator.tuning.space import Space, described, shown

MOST_ROWS, REDRAW_SECONDS = 20, 0.5
STYLES = {"running": "cyan", "pruned": "dim", "waiting": "dim", "failed": "red", "diverged": "red"}


def show_start(space: Space, ledger: Ledger, terminal: Terminal) -> None:
    keys, rungs = " and ".join(space.dimensions), ledger.rungs
    terminal.say(
        f"{ledger.folder.path.name}: {space.size} trials ({space.search}) of {keys}", "bold"
    )
    if rungs:
        steps = " and ".join(map(str, rungs))
        terminal.say(
            f"One in {space.settings.reduction} goes on at step{'s' * (len(rungs) > 1)} {steps}."
        )
    elif space.settings.prune and space.size > 1:
        terminal.warn(
            "No trial can be pruned: none validates after its warm-up and before its end. "
            "Lower train.eval_every."
        )
    if begun := sum(trial.steps > 0 for trial in ledger.trials):
        terminal.say(f"Going on: {begun} of them have begun.")


def leaderboard(space: Space, ledger: Ledger, rows: int = MOST_ROWS) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("trial", *space.dimensions, "steps", "best step", "validation loss"):
        table.add_column(Text(printable(heading)), justify="right", overflow="fold")
    table.add_column("status")
    ranked = ledger.ranked()
    running = [trial for trial in ranked if trial.status == "running"]
    listed = [*running, *(trial for trial in ranked if trial not in running)][:rows]
    for trial in (trial for trial in ranked if trial in listed):
        best = (
            ("", "") if trial.best_step is None else (trial.best_step, f"{trial.best_val_loss:.4f}")
        )
        values = (shown(trial.params[key]) for key in space.dimensions)
        cells = (trial.number, *values, trial.steps, *best, trial.status.replace("_", " "))
        style = "bold" if trial is ledger.best else STYLES.get(trial.status)
        table.add_row(*(Text(printable(str(cell))) for cell in cells), style=style)
    if len(ranked) > rows:
        table.caption = f"and {len(ranked) - rows} more"
    return table


@contextmanager
def watching(
    space: Space, ledger: Ledger, refresh: Callable[[], None], terminal: Terminal
) -> Iterator[Callable[[], None]]:
    """Gives a function to call often. A live table on a terminal; elsewhere, a line for each change."""
    console = terminal.console
    live = Live(console=console, transient=True, auto_refresh=False)
    said = {trial.number: _line(trial) for trial in ledger.trials}
    drawn = 0.0

    def show() -> None:
        nonlocal drawn
        refresh()
        if console.is_terminal and time.monotonic() - drawn > REDRAW_SECONDS:
            drawn = time.monotonic()
            live.update(
                leaderboard(space, ledger, min(MOST_ROWS, console.height - 7)), refresh=True
            )
        for trial in ledger.trials:
            line = _line(trial)
            if line and (trial.error or not console.is_terminal) and said.get(trial.number) != line:
                said[trial.number] = line
                terminal.say(line)

    with live if console.is_terminal else nullcontext():
        yield show
        show()


def _line(trial: Trial) -> str | None:
    if trial.status in ("waiting", "running"):
        return None
    loss = f", validation loss {trial.best_val_loss:.4f}" if trial.best_step else ""
    cause = f": {trial.error}" if trial.error else ""
    state = f"{trial.status.replace('_', ' ')} at step {trial.steps}"
    return f"trial {trial.number} ({described(trial.params)}) {state}{loss}{cause}"


def show_end(space: Space, ledger: Ledger, terminal: Terminal) -> None:
    terminal.show(leaderboard(space, ledger))
    summary = ledger.document()
    ran, whole = summary["steps_run"], summary["steps_unpruned"]
    terminal.say(f"Ran {ran:,} of {whole:,} steps, which saved {1 - ran / whole:.0%}.")
    for hint in ledger.hints:
        terminal.say(hint, "yellow")
