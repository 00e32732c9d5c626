"""Matplotlib, set up to give small SVG that sits inside the page."""

import io
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib.style
import numpy as np
from markupsafe import Markup, escape
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from orchestrator.reporting.reading import Curve

INK, MUTED, GRID = "#1c2330", "#66707f", "#e7eaef"
BLUE, ORANGE, GREEN, RED = "#2563c9", "#dd6b0d", "#178449", "#c53030"
PALETTE = (
    BLUE, ORANGE, "#8b53c6", "#0e9aa7", "#d6488f", "#8a6a3b", "#a39b00", "#5b6b82", "#6aa9f4", RED,
)  # fmt: skip
MOST_POINTS = 500
WIDE, HALF, SMALL = (11.0, 3.9), (5.4, 3.5), (2.7, 1.7)
STYLE = {
    "font.size": 9.5,
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.color": INK,
    "axes.edgecolor": "#c4cad4",
    "axes.labelcolor": MUTED,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": GRID,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


@contextmanager
def drawing() -> Iterator[None]:
    """Whatever the user's matplotlibrc says."""
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of glyphs that its font lacks; the browser's draws them.
        yield


class Chart:
    def __init__(self, size: tuple[float, float], x: str = "", y: str = "") -> None:
        width, height = size
        # Margins are fixed, in inches: measuring the labels would take as long as drawing.
        left, bottom = 0.8 if y else 0.58, 0.5 if x else 0.25
        self._figure = Figure(size)
        self._tips: list[str] = []
        self.axes: Axes = self._figure.add_axes(
            (left / width, bottom / height, 1 - (left + 0.2) / width, 1 - (bottom + 0.12) / height),
            xlabel=x,
            ylabel=y,
        )
        bins = 4 if size == SMALL else 8
        self.axes.xaxis.set_major_locator(MaxNLocator(bins, integer=True, steps=[1, 2, 5, 10]))
        self.axes.yaxis.set_major_locator(MaxNLocator(bins, steps=[1, 2, 5, 10]))
        for axis in (self.axes.xaxis, self.axes.yaxis):
            axis.set_major_formatter(FuncFormatter(_tick))

    def tip(self, text: str) -> str:
        """As an artist's `gid`, shows the text when the pointer is on it."""
        self._tips.append(text)
        return f"tip-{len(self._tips) - 1}"

    def scale(self, which: str, values: Sequence[float], *, beyond: float = 20) -> bool:
        """Makes the axis logarithmic if the values span more than that factor, and says so."""
        if not values or min(values) <= 0 or max(values) <= beyond * min(values):
            return False
        self.axes.set(**{f"{which}scale": "log"})
        axis: Axis = getattr(self.axes, f"{which}axis")
        span = max(values) / min(values)
        steps = (
            (1,) if span > (300 if which == "x" else 1e4) else (1, 3) if span > 30 else (1, 2, 5)
        )
        axis.set_major_locator(LogLocator(subs=steps, numticks=8))
        axis.set_minor_locator(NullLocator())
        axis.set_major_formatter(FuncFormatter(_tick))
        if label := axis.get_label_text():
            axis.set_label_text(f"{label} (log scale)")
        return True

    def svg(self, description: str) -> Markup:
        file = io.StringIO()
        nothing = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        with matplotlib.rc_context({"svg.hashsalt": description}):
            self._figure.savefig(file, format="svg", transparent=True, metadata=nothing)
        head, _, body = file.getvalue().partition("<svg")[2].partition(">")
        box = re.findall(r'viewBox="[^"]*"', head)[0]

        def group(match: re.Match[str]) -> str:
            if match[1] is None:
                return "<g>"  # Its id would come again in the page's next chart.
            return f'<g class="series"><title>{escape(self._tips[int(match[1])])}</title>'

        body = re.sub(r'<g id="(?:tip-(\d+)|[^"]*)">', group, body)
        body = re.sub(r"\s*\n\s*", " ", body)
        return Markup(f'<svg {box} role="img" aria-label="{escape(description)}">{body}')


def _tick(value: float, _position: int | None = None) -> str:
    if abs(value) >= 1e3 and value % 100 == 0:
        return f"{value / 1e3:g}k" if abs(value) < 1e6 else f"{value:.2g}"
    if 0 < abs(value) < 1e-3:
        return re.sub(r"\.?0*e-0?", "e-", f"{value:.2e}")
    return f"{value:g}"


def thinned(curve: Curve, most: int = MOST_POINTS) -> Curve:
    """A long curve as the means of equal stretches."""
    if len(curve[0]) <= most:
        return curve
    steps, values = (np.array_split(np.array(part), most) for part in curve)
    return [round(part.mean()) for part in steps], [float(part.mean()) for part in values]
