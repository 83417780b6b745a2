"""The plot of a sweep: cycles against on-chip memory and against multipliers."""

import io
from collections.abc import Callable
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator

from tuner.sweeping.results import DesignResult, SweepResult
from tuner.system.output import GENERATED

_STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_MOST_TICKS = 9


def plot_svg(result: SweepResult) -> str:
    """Designs of the front carry the numbers that they have in the table."""
    with matplotlib.rc_context(_STYLE):
        figure = Figure(figsize=(9, 4), layout="constrained")
        memory, array = figure.subplots(1, 2, sharey=True)
        _panel(memory, result, "on-chip memory, KiB", lambda d: (d.on_chip_bytes or 0) / 1024)
        _panel(array, result, "multipliers", lambda d: d.multipliers or 0)
        memory.set_ylabel("simulated cycles")
        memory.set_ylim(bottom=0)
        memory.yaxis.set_major_formatter(EngFormatter())
        figure.legend(*memory.get_legend_handles_labels(), loc="outside upper center", ncols=2)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata={"Date": None})
    svg = text.getvalue()
    return f"<!-- {GENERATED} -->\n{svg[svg.index('<svg') :]}"


def _panel(axes: Any, result: SweepResult, title: str, x: Callable[[DesignResult], float]) -> None:
    timed = [each for each in result.designs if each.cycles is not None]
    for on_front, color, label in (False, "#9db7d5", "beaten"), (True, "#c2571a", "Pareto front"):
        chosen = [each for each in timed if each.on_front == on_front]
        axes.scatter([*map(x, chosen)], [each.cycles for each in chosen], c=color, label=label)
    for number, each in enumerate(result.designs, 1):
        if each.on_front:
            axes.annotate(number, (x(each), each.cycles), (4, 4), textcoords="offset points")
    ticks = sorted(set(map(x, timed)))
    if ticks[0] > 0:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
    ticks = ticks[:: -(-len(ticks) // _MOST_TICKS)]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_xlabel(title)
    axes.grid(alpha=0.3)
