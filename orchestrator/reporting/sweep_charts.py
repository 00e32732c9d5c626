"""A sweep's charts: every curve with its end, and where in the space the good trials lie."""

from itertools import cycle
from typing import Any, Literal

import matplotlib
from markupsafe import Markup
from matplotlib.lines import Line2D

from orchestrator.reporting.canvas import GREEN, HALF, INK, MUTED, PALETTE, RED, WIDE, Chart
from orchestrator.reporting.curves import Series, overlay
from orchestrator.reporting.formatting import loss, setting
from orchestrator.reporting.reading import Sweep
from orchestrator.runs.sweep import Trial
from orchestrator.wording import printable

MARKERS = {
    "winner": "*", "completed": "o", "early stopped": "s", "pruned": "v", "diverged": "X",
    "failed": "P", "out of time": "D",
}  # fmt: skip
UNFINISHED = ">"
MOST_KEYS, MOST_NUMBERED, MOST_TICKS, LONGEST_TICK = 4, 40, 6, 14


def colour_of(trial: Trial, sweep: Sweep) -> str:
    return GREEN if _fate(trial, sweep) == "winner" else PALETTE[trial.number % len(PALETTE)]


def _fate(trial: Trial, sweep: Sweep) -> str:
    won = sweep.record.best and sweep.record.best.number == trial.number
    return "winner" if won else trial.status.replace("_", " ")


def _describe(trial: Trial) -> str:
    params = ", ".join(f"{key} {setting(value)}" for key, value in trial.params.items())
    result = f"{trial.status} after {trial.steps:,} steps, best {loss(trial.loss)}"
    return printable(f"Trial {trial.number}: {params}; {result}")


def _mark(chart: Chart, point: tuple[Any, Any], trial: Trial, sweep: Sweep, **style: Any) -> None:
    fate = _fate(trial, sweep)
    size = style.pop("size", 7.5) * (1.9 if fate == "winner" else 1)
    style = {"color": colour_of(trial, sweep), "zorder": 4 + (fate == "winner"), **style}
    marker, tip = MARKERS.get(fate, UNFINISHED), chart.tip(_describe(trial))
    chart.axes.plot(*point, marker, markersize=size, gid=tip, **style)


def _places(chart: Chart, which: Literal["x", "y"], values: list[Any]) -> list[float]:
    """Where values lie on an axis: a grid's evenly and by name, a range's by their size."""
    axis = getattr(chart.axes, f"{which}axis")
    numeric = all(type(value) in (int, float) for value in values)
    if numeric and len(set(values)) > MOST_TICKS:
        if not chart.scale(which, values, beyond=5):
            chart.axes.locator_params(which, nbins=5, integer=False)
        return values
    names = list(dict.fromkeys(map(setting, sorted(values) if numeric else values)))
    axis.set_ticks(range(len(names)), [printable(name[-LONGEST_TICK:]) for name in names])
    return [names.index(setting(value)) for value in values]


def sweep_charts(sweep: Sweep) -> dict[str, Markup]:
    """The first is the wide one."""
    begun = [trial for trial in sweep.record.trials if trial.number in sweep.trials]
    begun.sort(key=lambda trial: _fate(trial, sweep) == "winner")  # Drawn last, so on top.
    series = [
        Series(
            sweep.trials[trial.number],
            _describe(trial),
            colour_of(trial, sweep),
            2.8 if _fate(trial, sweep) == "winner" else 1.3,
        )
        for trial in begun
    ]
    if (chart := overlay(series, "val_loss", WIDE)) is None:
        return {}
    _mark_ends(chart, begun, sweep)
    charts = {"Validation loss, and where each trial stopped": chart.svg("Trials' validation loss")}
    if chart := overlay(series, "loss"):
        charts["Training loss"] = chart.svg("Trials' training loss")
    keys = list(dict.fromkeys(key for trial in begun for key in trial.params))
    if {"train.lr", "lora.rank"} & {*keys} and (chart := _rate_against_rank(begun, sweep)):
        charts["Learning rate against rank; darker is a lower loss"] = chart.svg("Rate and rank")
    scored = [trial for trial in begun if trial.loss is not None]
    for key in keys[:MOST_KEYS] if scored else ():
        if key == "train.lr":
            title = "Loss against learning rate; dotted lines are the rungs"
            charts[title] = _loss_by_rate(scored, sweep).svg("Loss against learning rate")
        else:
            charts[f"Best loss by {key}"] = _loss_by(key, scored, sweep).svg(f"Best loss by {key}")
    return charts


def _mark_ends(chart: Chart, trials: list[Trial], sweep: Sweep) -> None:
    fates = set()
    for trial in trials:
        steps, losses = sweep.trials[trial.number].curve("val_loss")
        if steps:
            end = max(steps[-1], trial.steps)  # Later, if it stopped between validations.
            last = (
                losses[-1]
                if steps[-1] or trial.loss is None or trial.ranking_error is not None
                else trial.loss
            )
            chart.axes.plot(
                [steps[-1], end], [losses[-1], last], ":", color=colour_of(trial, sweep)
            )
            _mark(chart, (end, last), trial, sweep)
            fates.add(_fate(trial, sweep))
    handles = [
        Line2D([], [], color=INK, marker=MARKERS.get(fate, UNFINISHED), linestyle="", label=fate)
        for fate in dict.fromkeys([*MARKERS, *sorted(fates)])
        if fate in fates
    ]
    for count, step in enumerate(sweep.record.rungs):
        line = chart.axes.axvline(step, color=MUTED, linestyle=":", linewidth=1, label="rung")
        handles += [] if count else [line]
    chart.axes.legend(handles=handles, loc="best", edgecolor="none", framealpha=0.85)


def _rate_against_rank(trials: list[Trial], sweep: Sweep) -> Chart | None:
    configs = {number: run.record.config for number, run in sweep.trials.items()}
    rank_of = {number: config.lora.rank for number, config in configs.items() if config.lora}
    if not (trials := [trial for trial in trials if trial.number in rank_of]):
        return None
    chart = Chart(HALF, "learning rate", "rank")
    rates = _places(chart, "x", [configs[trial.number].train.lr for trial in trials])
    ranks = _places(chart, "y", [rank_of[trial.number] for trial in trials])
    # By place, not by value: one trial that blew up would leave all others the same shade.
    losses = sorted({t.loss for t in trials if t.loss is not None})
    for trial, point in zip(trials, zip(rates, ranks, strict=True), strict=True):
        shade: Any = RED
        if trial.loss is not None and trial.status not in ("diverged", "failed"):
            place = losses.index(trial.loss) / max(1, len(losses) - 1)
            shade = matplotlib.colormaps["Blues"](1 - 0.85 * place)
        edge = {"markeredgecolor": MUTED, "markeredgewidth": 0.5}
        _mark(chart, point, trial, sweep, color=shade, size=11, **edge)
        if len(trials) <= MOST_NUMBERED:
            above: dict[str, Any] = {"textcoords": "offset points", "ha": "center", "size": 8.5}
            chart.axes.annotate(str(trial.number), point, (0, 13), color=MUTED, **above)
    chart.axes.margins(0.1, 0.25)
    return chart


def _loss_by(key: str, trials: list[Trial], sweep: Sweep) -> Chart:
    chart = Chart(HALF, printable(key), f"best {sweep.record.measure}")
    places = _places(chart, "x", [trial.params.get(key) for trial in trials])
    chart.scale("y", [trial.loss or 0 for trial in trials], beyond=8)
    for trial, place in zip(trials, places, strict=True):
        _mark(chart, (place, trial.loss), trial, sweep)
    chart.axes.margins(0.12)
    return chart


def _loss_by_rate(trials: list[Trial], sweep: Sweep) -> Chart:
    """A colour for each rank. A line joins only losses that were taken equally far into their runs."""
    chart, record = Chart(HALF, "learning rate", sweep.record.measure), sweep.record
    trials = sorted(trials, key=lambda trial: trial.params["train.lr"])
    places = _places(chart, "x", [trial.params["train.lr"] for trial in trials])
    chart.scale(
        "y", [x for trial in trials for x in (trial.loss or 0, *trial.rung_losses)], beyond=4
    )
    ranks, stages = sorted(set(map(record.rank_of, trials))), len(record.rungs) + 1
    for rank, colour in zip(ranks, cycle(PALETTE)):
        own = [pair for pair in zip(places, trials, strict=True) if record.rank_of(pair[1]) == rank]
        for stage in range(stages):
            if points := [(x, t.rung_losses[stage]) for x, t in own if stage < len(t.rung_losses)]:
                style = "-" if stage == stages - 1 else ".:"
                chart.axes.plot(*zip(*points, strict=True), style, color=colour)
        for place, trial in own:
            _mark(chart, (place, trial.loss), trial, sweep, color=colour)
        chart.axes.plot([], [], color=colour, label=f"rank {rank}")
    if 0 < len(ranks) <= len(PALETTE) and ranks != [0]:
        chart.axes.legend(loc="best", edgecolor="none", framealpha=0.85)
    chart.axes.margins(0.12)
    return chart
