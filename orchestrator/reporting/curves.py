"""The charts of a run, and of runs side by side."""

from collections.abc import Sequence
from dataclasses import dataclass

from markupsafe import Markup
from matplotlib.ticker import PercentFormatter

from orchestrator.reporting.canvas import (
    BLUE,
    GREEN,
    HALF,
    MUTED,
    ORANGE,
    SMALL,
    WIDE,
    Chart,
    thinned,
)
from orchestrator.reporting.formatting import loss
from orchestrator.reporting.reading import Run

MOST_DOTS, OVERLAID_POINTS = 40, 120

# These have a validation curve too. An objective has only some of them.
VALIDATED = {
    "Token accuracy": "token_accuracy",
    "Pairs ranked right": "reward_accuracy",
    "Reward margin": "reward_margin",
    "Reward of the chosen": "reward_chosen",
    "Reward of the rejected": "reward_rejected",
}


@dataclass(frozen=True)
class Series:
    """One of several runs in a chart."""

    run: Run
    label: str
    colour: str
    width: float = 1.5


def loss_chart(run: Run) -> Markup | None:
    whole, validation = run.curve("loss"), run.curve("val_loss")
    train = thinned(whole)
    if not train[0] and not validation[0]:
        return None
    chart = Chart(WIDE, "step", "loss")
    axes = chart.axes
    chart.scale("y", train[1] + validation[1])
    label = "training" if train is whole else "training, averaged"
    axes.plot(*train, color=BLUE, linewidth=1.2, alpha=0.8, label=label)
    dots = "o" if len(validation[0]) <= MOST_DOTS else ""
    axes.plot(*validation, color=ORANGE, linewidth=2, label="validation", marker=dots, ms=4.5)
    if best := run.record.best:
        label = f"best: step {best.step:,}, {loss(best.val_loss)}"
        axes.plot(best.step, best.val_loss, "*", color=GREEN, markersize=15, label=label)
    for count, step in enumerate(sorted(set(run.restarts))):
        tip = chart.tip(f"Restart from step {step:,}")
        label = "" if count else "restart"
        axes.axvline(step, color=MUTED, linestyle="--", linewidth=1, label=label, gid=tip)
    axes.legend(loc="best", edgecolor="none", framealpha=0.85)
    return chart.svg("Training and validation loss by step")


def small_charts(run: Run) -> dict[str, Markup]:
    timed = [line for line in run.metrics if line.get("step_seconds")]
    speeds = [line["tokens"] / line["step_seconds"] for line in timed]
    curves = {
        **{title: run.curve(name) for title, name in VALIDATED.items()},
        "Learning rate": run.curve("lr"),
        "Gradient norm": run.curve("grad_norm"),
        "Tokens a second": ([line["step"] for line in timed], speeds),
    }
    charts = {}
    for title, curve in curves.items():
        if len(curve[0]) < 2:
            continue
        chart = Chart(SMALL)
        chart.axes.plot(*thinned(curve, 200), color=BLUE, linewidth=1.1)
        if name := VALIDATED.get(title):
            chart.axes.plot(*run.curve(f"val_{name}"), color=ORANGE, linewidth=1.6)
            if name.endswith("accuracy"):
                chart.axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            chart.axes.set_ylim(0, 1.08 * chart.axes.dataLim.ymax or 1)
        charts[title] = chart.svg(f"{title} by step")
    return charts


def overlay(series: Sequence[Series], name: str, size: tuple[float, float] = HALF) -> Chart | None:
    """`name` is `loss` or `val_loss`."""
    curves = [thinned(one.run.curve(name), OVERLAID_POINTS) for one in series]
    if not (values := [value for _, losses in curves for value in losses]):
        return None
    chart = Chart(size, "step", "validation loss" if name == "val_loss" else "training loss")
    chart.scale("y", values, beyond=8)
    for one, curve in zip(series, curves, strict=True):
        width = one.width if name == "val_loss" else 0.7 * one.width
        chart.axes.plot(*curve, color=one.colour, linewidth=width, gid=chart.tip(one.label))
    return chart


def compared_charts(series: Sequence[Series]) -> dict[str, Markup]:
    charts = {}
    if chart := overlay(series, "val_loss"):
        for one in series:
            if best := one.run.record.best:
                tip = chart.tip(f"{one.label}: {loss(best.val_loss)} at step {best.step:,}")
                point = best.step, best.val_loss
                chart.axes.plot(*point, "*", color=one.colour, markersize=12, gid=tip)
        charts["Validation loss; a star marks the best step"] = chart.svg("Validation loss by step")
    if chart := overlay(series, "loss"):
        charts["Training loss"] = chart.svg("Training loss by step")
    return charts
