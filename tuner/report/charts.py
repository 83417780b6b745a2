"""The plots, as SVG that goes into the page as it is. Matplotlib escapes the text in it."""

import io
import math
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from db.records import BASELINE_SPACE
from tuner.display.figures import short_time
from tuner.display.tables import printable
from tuner.report.history import History
from tuner.report.learning import Forecast, spread
from tuner.study import cost_of

_MAIN, _DOTS, _WINNER, _FAINT = "#1d5fa8", "#9db7d5", "#c2571a", "#d9dde3"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "tuner",
    "text.parse_math": False,
    "font.family": "sans-serif",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a929c",
    "axes.axisbelow": True,
    "grid.color": _FAINT,
    "grid.linewidth": 0.5,
}
_CLOCK = ((3600, "hours"), (60, "minutes"), (1, "seconds"))
_DOT_COUNT = 300
_BAR_COUNT = 8


def progress(history: History, *, by_time: bool) -> Markup | None:
    """The fastest checked reading so far, above a sample of the others."""
    places: Sequence[float] = range(1, len(history.trials) + 1)
    label = "trials"
    if by_time:
        scale, unit = next(each for each in _CLOCK if history.elapsed[-1] >= 3 * (each[0] - 1))
        places, label = [seconds / scale for seconds in history.elapsed], f"wall time, {unit}"
    costs = (cost_of(row) if row.checked else None for row in history.trials)
    points = [(x, cost) for x, cost in zip(places, costs, strict=True) if cost]
    if not points:
        return None
    records = [points[0]]
    for point in points:
        if point[1] < records[-1][1]:
            records.append(point)
    # The untuned function can be a hundred times slower, and would flatten all the rest.
    tuned = [c for r in history.trials if r.space != BASELINE_SPACE and (c := cost_of(r))]
    top = max(tuned, default=records[0][1])
    line = [*spread(records[:-1], _DOT_COUNT), records[-1], (places[-1], records[-1][1])]

    def draw(axes: Any) -> None:
        axes.plot(*zip(*spread(points, _DOT_COUNT), strict=True), ".", color=_DOTS, markersize=4)
        axes.plot(*zip(*line, strict=True), drawstyle="steps-post", color=_MAIN, linewidth=1.8)
        if history.cost:
            axes.axhline(history.cost, color=_WINNER, linewidth=1, linestyle="--")
        margin = max((top / records[-1][1]) ** 0.06, 1.02)
        axes.set_ylim(records[-1][1] / margin, max(top, records[-1][1]) * margin)
        _cost_axis(axes, "y", history.simulated)
        axes.set_xlim(left=0)
        axes.set_xlabel(label)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=not by_time, steps=[1, 2, 5]))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.9g}"))

    return _svg(draw)


def importance(shares: Mapping[str, float]) -> Markup:
    top = list(shares.items())[:_BAR_COUNT]

    def draw(axes: Any) -> None:
        bars = axes.barh(range(len(top)), [share for _, share in top], 0.65, color=_MAIN)
        axes.bar_label(bars, [f"{share:.0%}" for _, share in top], padding=3)
        axes.set_yticks(range(len(top)), [_shortened(name) for name, _ in top])
        axes.set(xticks=[], ylim=(max(len(top), 4) - 0.4, -0.6))
        axes.margins(x=0.2)
        axes.spines["bottom"].set_visible(False)

    return _svg(draw, left=0.42, bottom=0.03)


def predictions(forecast: Forecast, simulated: bool) -> Markup:
    both = np.concatenate([forecast.predicted, forecast.measured])
    ends = (both.min() / 1.1, both.max() * 1.1)

    def draw(axes: Any) -> None:
        axes.plot(ends, ends, color="#8a929c", linewidth=0.8)
        axes.plot(forecast.measured, forecast.predicted, ".", color=_MAIN, markersize=4, alpha=0.6)
        axes.set(xlim=ends, ylim=ends, xlabel="measured", ylabel="predicted")
        _cost_axis(axes, "x", simulated)
        _cost_axis(axes, "y", simulated)

    return _svg(draw, left=0.25)


def _cost_axis(axes: Any, which: str, simulated: bool) -> None:
    axes.set(**{f"{which}scale": "log"})
    axis = getattr(axes, f"{which}axis")
    low, high = axis.get_view_interval()
    decades = math.log10(high / low)
    steps: Sequence[float] = (1, 2, 5) if decades < 1.5 else (1, 3) if decades < 2.2 else (1,)
    is_narrow = decades < 0.8
    axis.set_major_locator(MaxNLocator(4) if is_narrow else LogLocator(subs=steps, numticks=6))
    axis.set_minor_locator(NullLocator())
    spell = _short_count if simulated else short_time
    axis.set_major_formatter(FuncFormatter(lambda value, _: _without_zeros(spell(value))))
    axis.grid(True)


def _short_count(value: float) -> str:
    scale, letter = next(
        (each for each in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if value >= each[0]), (1, "")
    )
    return f"{value / scale:.4g}{letter}"


def _without_zeros(text: str) -> str:
    return re.sub(r"\.0+(?= )", "", text)


def _shortened(name: str) -> str:
    name = printable(name)
    return name if len(name) <= 20 else f"{name[:19]}…"


def _svg(draw: Callable[[Any], None], *, left: float = 0.2, bottom: float = 0.18) -> Markup:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of glyphs that only the browser needs
        figure = Figure(figsize=(3.7, 2.6))
        draw(figure.add_axes((left, bottom, 0.95 - left, 0.97 - bottom)))
        text = io.StringIO()
        blank = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(text, format="svg", transparent=True, metadata=blank)
    svg = text.getvalue()
    # The ids of groups would repeat from plot to plot, and namespaces mean nothing in HTML.
    opening, _, rest = svg[svg.index("<svg") :].partition(">")
    opening = re.sub(r' xmlns(:\w+)?="[^"]*"', "", opening)
    return Markup(re.sub(r">\s+<", "><", re.sub(r'<g id="[^"]*"', "<g", f"{opening}>{rest}")))
