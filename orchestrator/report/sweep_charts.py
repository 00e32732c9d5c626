"""A sweep's charts: every curve with its end, and where in the space the good trials lie."""

from typing import Any

import matplotlib
from markupsafe import Markup
from matplotlib.lines import Line2D

from orchestrator.config.keys import lookup
from orchestrator.report.canvas import GREEN, HALF, INK, MUTED, PALETTE, RED, WIDE, Chart
from orchestrator.report.curves import Series, overlay
from orchestrator.report.reading import Sweep
from orchestrator.report.wording import loss, setting
from orchestrator.terminal import printable

Trial = dict[str, Any]
MARKERS = {
    "winner": "*", "completed": "o", "early stopped": "s", "pruned": "v", "diverged": "X",
    "failed": "P", "out of time": "D",
}  # fmt: skip
UNFINISHED = ">"
MOST_KEYS, MOST_NUMBERED, LONGEST_TICK = 4, 40, 16


def colour_of(trial: Trial, sweep: Sweep) -> str:
    return GREEN if _fate(trial, sweep) == "winner" else PALETTE[trial["number"] % len(PALETTE)]


def _fate(trial: Trial, sweep: Sweep) -> str:
    won = (sweep.document["best"] or {}).get("number") == trial["number"]
    return "winner" if won else str(trial["status"]).replace("_", " ")


def _describe(trial: Trial) -> str:
    params = ", ".join(f"{key} {setting(value)}" for key, value in trial["params"].items())
    result = (
        f"{trial['status']} after {trial['steps']:,} steps, best {loss(trial['best_val_loss'])}"
    )
    return printable(f"Trial {trial['number']}: {params}; {result}")


def _mark(chart: Chart, point: tuple[Any, Any], trial: Trial, sweep: Sweep, **style: Any) -> None:
    fate = _fate(trial, sweep)
    size = style.pop("size", 7.5) * (1.9 if fate == "winner" else 1)
    style = {"color": colour_of(trial, sweep), "zorder": 4 + (fate == "winner"), **style}
    marker, tip = MARKERS.get(fate, UNFINISHED), chart.tip(_describe(trial))
    chart.axes.plot(*point, marker, markersize=size, gid=tip, **style)


def _number(chart: Chart, point: tuple[Any, Any], trial: Trial, sweep: Sweep) -> None:
    if len(sweep.trials) <= MOST_NUMBERED:
        text = str(trial["number"])
        chart.axes.annotate(
            text, point, (10, -3), textcoords="offset points", color=MUTED, size=8.5
        )


def sweep_charts(sweep: Sweep) -> dict[str, Markup]:
    """The first is the wide one."""
    begun = [trial for trial in sweep.document["trials"] if trial["number"] in sweep.trials]
    begun.sort(key=lambda trial: _fate(trial, sweep) == "winner")  # Drawn last, so on top.
    series = [
        Series(
            sweep.trials[trial["number"]],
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
    keys = list(dict.fromkeys(key for trial in begun for key in trial["params"]))
    if {"train.lr", "lora.rank"} & {*keys} and (chart := _rate_against_rank(begun, sweep)):
        charts["Learning rate against rank; darker is a lower loss"] = chart.svg("Rate and rank")
    scored = [trial for trial in begun if trial["best_val_loss"] is not None]
    for key in keys[:MOST_KEYS] if scored else ():
        charts[f"Best loss by {key}"] = _loss_by(key, scored, sweep).svg(f"Best loss by {key}")
    return charts


def _mark_ends(chart: Chart, trials: list[Trial], sweep: Sweep) -> None:
    fates = set()
    for trial in trials:
        steps, losses = sweep.trials[trial["number"]].curve("val_loss")
        if steps:
            _mark(chart, (steps[-1], losses[-1]), trial, sweep)
            fates.add(_fate(trial, sweep))
    handles = [
        Line2D([], [], color=INK, marker=MARKERS.get(fate, UNFINISHED), linestyle="", label=fate)
        for fate in dict.fromkeys([*MARKERS, *sorted(fates)])
        if fate in fates
    ]
    for count, step in enumerate(sweep.document.get("rungs") or ()):
        line = chart.axes.axvline(step, color=MUTED, linestyle=":", linewidth=1, label="rung")
        handles += [] if count else [line]
    chart.axes.legend(handles=handles, loc="best", edgecolor="none", framealpha=0.85)


def _rate_against_rank(trials: list[Trial], sweep: Sweep) -> Chart | None:
    points = []
    for trial in trials:
        config = sweep.trials[trial["number"]].record["config"]
        if rank := lookup(config, "lora.rank"):
            points.append((trial, config["train"]["lr"], rank))
    if not points:
        return None
    chart = Chart(HALF, "learning rate", "rank")
    chart.scale("x", [rate for _, rate, _ in points], beyond=5)
    ranks = sorted({rank for _, _, rank in points})
    chart.scale("y", ranks, beyond=3)
    if len(ranks) <= 10:
        chart.axes.set_yticks(ranks)
    # By place, not by value: one trial that blew up would leave all others the same shade.
    losses = sorted({trial["best_val_loss"] for trial, _, _ in points} - {None})
    for trial, rate, rank in points:
        shade: Any = RED
        if (best := trial["best_val_loss"]) is not None:
            place = losses.index(best) / max(1, len(losses) - 1)
            shade = matplotlib.colormaps["Blues"](1 - 0.85 * place)
        edge = {"markeredgecolor": MUTED, "markeredgewidth": 0.5}
        _mark(chart, (rate, rank), trial, sweep, color=shade, size=11, **edge)
        _number(chart, (rate, rank), trial, sweep)
    chart.axes.margins(0.1, 0.18)
    return chart


def _loss_by(key: str, trials: list[Trial], sweep: Sweep) -> Chart:
    chart = Chart(HALF, printable(key), "best validation loss")
    values = [trial["params"].get(key) for trial in trials]
    if all(type(value) in (int, float) for value in values):
        chart.scale("x", values, beyond=5)
        if len(set(values)) <= 6 and all(type(value) is int for value in values):
            chart.axes.set_xticks(sorted(set(values)))
        elif chart.axes.get_xscale() == "linear":
            chart.axes.locator_params("x", nbins=5, integer=False)
    else:
        names = list(dict.fromkeys(map(setting, values)))
        chart.axes.set_xticks(range(len(names)), [printable(n[-LONGEST_TICK:]) for n in names])
        values = [names.index(setting(value)) for value in values]
    chart.scale("y", [trial["best_val_loss"] for trial in trials], beyond=8)
    for trial, value in zip(trials, values, strict=True):
        _mark(chart, (value, trial["best_val_loss"]), trial, sweep)
        _number(chart, (value, trial["best_val_loss"]), trial, sweep)
    chart.axes.margins(0.1)
    return chart
