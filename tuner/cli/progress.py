"""Shows a run on standard error: a live table on a terminal, and plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Iterator, Sequence
from operator import attrgetter

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from db.records import BASELINE_SPACE
from tuner.display.figures import counted, figure, short_time, wall_time, whole
from tuner.display.tables import Column, printable
from tuner.tuning.summary import Progress, TaskResult

COLUMNS = (
    Column("workload", attrgetter("workload"), least=20),
    Column("uses", lambda task: f"{task.occurrences}x" * (task.occurrences > 1), numeric=True),
    Column("trials", lambda task: str(task.trials), numeric=True),
    Column("failed", lambda task: str(task.failures), numeric=True),
    Column("time", lambda task: short_time(task.seconds), numeric=True),
    Column("simulated cycles", lambda task: whole(task.cycles), numeric=True),
    Column("GFLOP/s", lambda task: figure(task.gflops), numeric=True),
    Column("speed-up", lambda task: _speedup(task), numeric=True),
    Column("drift", lambda task: f"{task.drift:.0%}" if _has_drifted(task) else "", numeric=True),
    Column("of roofline", lambda task: _roofline(task), numeric=True),
)
_NOTABLE_DRIFT = 0.1
_SECONDS_BETWEEN_FRAMES = 0.2
_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def open_progress() -> Iterator[Progress]:
    console = Console(stderr=True)
    if not (sys.stderr.isatty() and console.is_interactive):
        yield _Lines()
        return
    # No thread redraws it, since that would disturb the timings.
    waiting = Text("Reading the workload", style="dim")
    with Live(waiting, console=console, auto_refresh=False, transient=True) as live:
        live.refresh()
        yield _LiveTable(live)


def hardware_of(task: TaskResult) -> str:
    return f"{task.target} on {task.device}, {counted(task.threads, 'thread')}"


def latency_of(task: TaskResult) -> float:
    return task.occurrences * (task.seconds or task.cycles or 0)


def footnotes(tasks: Sequence[TaskResult]) -> Iterator[str]:
    """What the marks in the table of these tasks mean."""
    if any(task.speedup_is_estimate for task in tasks):
        yield "~ The untuned time is estimated from a slice of its loops."
    if any(map(_has_drifted, tasks)):
        yield (
            "drift: The same kernels' times varied this much during the run. Each winner and "
            "speed-up comes from readings taken together."
        )
    if any(task.below_roofline for task in tasks):
        yield (
            "of roofline: These tasks are far below what the measured peak and bandwidth allow. "
            "More time may help, since MetaSchedule's generated space is searched for them too."
        )


def _roofline(task: TaskResult) -> str:
    return f"{task.below_roofline:.1%}" if task.below_roofline else ""


def _has_drifted(task: TaskResult) -> bool:
    return (task.drift or 0) >= _NOTABLE_DRIFT


def _speedup(task: TaskResult) -> str:
    if task.space == BASELINE_SPACE:
        return "untuned"
    return "~" * task.speedup_is_estimate + figure(task.speedup, "x") if task.speedup else ""


class _Lines:
    """A line for each gain or failure, and one now and then to show that the run is alive."""

    def __init__(self) -> None:
        self._shown: dict[str, TaskResult] = {}
        self._last_line = time.monotonic()

    def start(self, tasks: Sequence[TaskResult]) -> None:
        stored = sum(task.trials for task in tasks)
        resumed = f", continuing from {counted(stored, 'trial')}" * bool(stored)
        self._print(f"Tuning {counted(len(tasks), 'task')} for {hardware_of(tasks[0])}{resumed}")

    def update(self, task: TaskResult, seconds_left: float | None) -> None:
        shown = self._shown.get(task.workload_id)
        news = not shown or latency_of(task) < 0.99 * latency_of(shown)
        if shown and not news and shown.failures == task.failures:
            news = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
            if not news:
                return
        self._shown[task.workload_id] = task
        parts = [counted(task.trials, "trial"), f"{task.failures} failed" * bool(task.failures)]
        parts += [
            f"best {short_time(task.seconds)}" if task.seconds else "",
            f"best {whole(task.cycles)} simulated cycles" if task.cycles else "",
            figure(task.gflops, " GFLOP/s"),
            _speedup(task),
            f"drift {task.drift:.0%}" if _has_drifted(task) else "",
            "" if seconds_left is None else f"{wall_time(seconds_left)} left",
        ]
        self._print(f"{task.workload}: {', '.join(filter(None, parts))}")

    def _print(self, line: str) -> None:
        self._last_line = time.monotonic()
        print(printable(line), file=sys.stderr, flush=True)


class _LiveTable:
    """The table that a terminal shows while a run goes on."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._tasks: dict[str, TaskResult] = {}
        self._last_frame = 0.0

    def start(self, tasks: Sequence[TaskResult]) -> None:
        self._tasks = {task.workload_id: task for task in tasks}
        self._draw(tasks[0], None)

    def update(self, task: TaskResult, seconds_left: float | None) -> None:
        is_first = self._tasks[task.workload_id].trials < 2
        self._tasks[task.workload_id] = task
        if is_first or time.monotonic() - self._last_frame >= _SECONDS_BETWEEN_FRAMES:
            self._draw(task, seconds_left)

    def _draw(self, current: TaskResult, seconds_left: float | None) -> None:
        """A model may have more tasks than the screen has lines, so the heaviest come first."""
        tasks = sorted(self._tasks.values(), key=latency_of, reverse=True)
        shown = tasks[: max(self._live.console.height - 5, 1)]
        if current not in shown:
            shown[-1] = current
        columns = [column for column in COLUMNS if any(map(column.text, tasks))]
        table = Table(box=None, pad_edge=False)
        for column in columns:
            table.add_column(
                column.title,
                justify="right" if column.numeric else "left",
                no_wrap=column.numeric,
            )
        for task in shown:
            cells = [printable(column.text(task)) for column in columns]
            style = "bold" if task is current and len(tasks) > 1 else None
            table.add_row(*(Text(c, no_wrap=True, overflow="ellipsis") for c in cells), style=style)
        status = [counted(sum(task.trials for task in tasks), "trial")]
        status += [f"{len(tasks) - len(shown)} more tasks"] * (len(tasks) > len(shown))
        status += [] if seconds_left is None else [f"{wall_time(seconds_left)} left"]
        heading = Text(printable(hardware_of(current)))
        self._live.update(Group(heading, table, Text(", ".join(status), "dim")), refresh=True)
        self._last_frame = time.monotonic()
