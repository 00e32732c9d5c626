"""The leaderboard."""

import time

from rich import box
from rich.live import Live
from rich.table import Table
from rich.text import Text

from orchestrator.cli.terminal import Terminal
from orchestrator.runs.sweep import SweepRecord, Trial
from orchestrator.tuning.events import SearchEnded, SweepChanged, SweepFinished, SweepStarted
from orchestrator.tuning.space import described, shown
from orchestrator.tuning.sweep_state import SweepState, ranked
from orchestrator.wording import printable

MOST_ROWS, REDRAW_SECONDS = 20, 0.5
STYLES = {"running": "cyan", "pruned": "dim", "waiting": "dim", "failed": "red", "diverged": "red"}


class SweepView:
    """A live table on a terminal; elsewhere, a line for each change."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal, self._console = terminal, terminal.console
        self._live = Live(console=self._console, transient=True, auto_refresh=False)
        self._said: dict[int, str | None] = {}
        self._drawn = 0.0

    def __call__(self, event: object) -> None:
        match event:
            case SweepStarted(state):
                self._said = {trial.number: _line(trial) for trial in state.trials}
                _show_start(state, self._terminal)
            case SweepChanged(state):
                self._redraw(state.trials)
            case SearchEnded():
                self._live.stop()
            case SweepFinished(sweep):
                _show_end(sweep, self._terminal)

    def _redraw(self, trials: list[Trial]) -> None:
        live = self._console.is_terminal
        if live and trials and time.monotonic() - self._drawn > REDRAW_SECONDS:
            self._drawn, rows = time.monotonic(), min(MOST_ROWS, self._console.height - 7)
            self._live.start()
            self._live.update(leaderboard(trials, rows), refresh=True)
        for trial in trials:
            line = _line(trial)
            if line and (trial.error or not live) and self._said.get(trial.number) != line:
                self._said[trial.number] = line
                self._terminal.say(line)


def _show_start(state: SweepState, terminal: Terminal) -> None:
    space, rungs = state.space, state.rungs
    keys = " and ".join(space.dimensions)
    name, steps = state.folder.path.name, " and ".join(map(str, rungs))
    at_rungs = f"at step{'s' * (len(rungs) > 1)} {steps}"
    if space.search == "default":
        then = ", and then the rank" if "lora.rank" in space.dimensions else ""
        terminal.say(f"{name}: searching the learning rate{then}", "bold")
        pruning = f"Trials are compared {at_rungs}."
    else:
        count = len(state.trials) + state.undrawn
        terminal.say(f"{name}: {count} trials ({space.search}) of {keys}", "bold")
        pruning = f"One in {space.settings.reduction} goes on {at_rungs}."
    if rungs and space.settings.prune:
        terminal.say(pruning)
    if begun := sum(trial.steps > 0 for trial in state.trials):
        terminal.say(f"Going on: {begun} of them have begun.")


def leaderboard(trials: list[Trial], rows: int = MOST_ROWS) -> Table:
    """Best first. If not all fit, those that are running are among the ones shown."""
    table, keys = Table(box=box.SIMPLE_HEAD, pad_edge=False), list(trials[0].params)
    for heading in ("trial", *keys, "steps", "best step", trials[0].measure):
        table.add_column(Text(printable(heading)), justify="right", overflow="fold")
    table.add_column("status")
    trials = ranked(trials)
    for trial in ranked(sorted(trials, key=lambda trial: trial.status != "running")[:rows]):
        loss = trial.loss
        best = ("", "") if loss is None else (trial.best_step or "", f"{loss:.4f}")
        values = (shown(trial.params.get(key)) for key in keys)
        cells = (trial.number, *values, trial.steps, *best, trial.status.replace("_", " "))
        style = "bold" if trial is trials[0] and trial.can_win else STYLES.get(trial.status)
        table.add_row(*(Text(printable(str(cell))) for cell in cells), style=style)
    if len(trials) > rows:
        table.caption = f"and {len(trials) - rows} more"
    return table


def _line(trial: Trial) -> str | None:
    if trial.status in ("waiting", "running"):
        return None
    loss = f", {trial.measure} {trial.loss:.4f}" if trial.can_win else ""
    cause = f": {trial.error}" if trial.error else ""
    state = f"{trial.status.replace('_', ' ')} at step {trial.steps}"
    return f"trial {trial.number} ({described(trial.params)}) {state}{loss}{cause}"


def _show_end(sweep: SweepRecord, terminal: Terminal) -> None:
    terminal.show(leaderboard(sweep.trials))
    ran, whole = sweep.steps_run, sweep.steps_unpruned
    terminal.say(f"Ran {ran:,} of {whole:,} steps, which saved {1 - ran / whole:.0%}.")
    if sweep.together > 1:
        terminal.say(f"Up to {sweep.together} trials shared each pass over the base.")
    if ties := sweep.ties_in_words():
        terminal.say(ties)
    for hint in sweep.hints:
        terminal.say(hint, "yellow")
