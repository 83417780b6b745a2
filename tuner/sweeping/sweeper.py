"""`tuner.sweep`: tunes one workload for many designs of an accelerator, and compares them."""

import importlib.util
import logging
import math
import tempfile
import time as clock
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

from tuner.errors import InputError
from tuner.search.budget import parse_duration
from tuner.sweeping.grid import Design, DesignGrid, Position, multipliers, on_chip_bytes
from tuner.sweeping.results import DesignResult, SweepResult, with_front
from tuner.sweeping.sampling import visit_designs
from tuner.system.output import check_folder, filling
from tuner.system.paths import expand_home
from tuner.tuning import session
from tuner.tuning.summary import TuneResult
from tuner.workloads.dims import Dims

PLOT = "pareto.svg"
_DEFAULT_TRIALS = 12
_NEIGHBOURS = 3
_log = logging.getLogger("tuner")


def sweep(
    workload: Any,
    *,
    target: str | Path,
    vary: Mapping[str, Sequence[Any]],
    time: str | float | timedelta | None = None,
    trials: int | None = None,
    designs: int = 32,
    db: str | Path | None = None,
    seed: int | None = None,
    dims: Dims | None = None,
    output: str | Path | None = None,
    progress: Callable[[DesignResult], None] | None = None,
) -> SweepResult:
    """Tunes the workload on the simulator for each design that `vary` makes of a description.

    `vary` maps a key, such as "memory.scratchpad.size", to its values. The other options are those
    of `tuner sweep`. The folder `output` gets each design's description, and the plot.
    """
    if type(designs) is not int or designs < 1:
        raise InputError(f"--designs is {designs!r}; give a whole number from 1")
    end = None if time is None else clock.monotonic() + parse_duration(time)
    trials = _DEFAULT_TRIALS if time is None and trials is None else trials
    grid = DesignGrid.read(target, vary)
    folder = None if output is None else expand_home(output)
    if folder is not None:
        check_folder(folder, {grid.file: "the target"})
    count = min(math.prod(grid.shape), designs)
    found: dict[Design, DesignResult] = {}

    def visit(position: Position) -> Sequence[float] | None:
        design = grid.design(position)
        found[design] = DesignResult(design.name, design.values, error=design.refusal)
        if design.description is not None:
            left = max(count - sum(each.cycles is not None for each in found.values()), 1)
            seconds = None if end is None else max((end - clock.monotonic()) / left, 1)
            with tempfile.TemporaryDirectory() as scratch:
                file = Path(scratch, "design.toml")
                file.write_text(design.text, encoding="utf-8")
                tuned = session.tune(
                    workload,
                    target=str(file),
                    time=seconds,
                    trials=trials,
                    db=db,
                    seed=seed,
                    dims=dims,
                    start_from=_nearest(design, found),
                )
            found[design] = replace(
                _with_result(found[design], tuned),
                multipliers=multipliers(design.description),
                on_chip_bytes=on_chip_bytes(design.description),
            )
        if progress:
            progress(found[design])
        return found[design].objectives

    visit_designs(grid, designs, seed, visit)
    if all(design.description is None for design in found):
        raise InputError(f"no design is possible; {next(iter(found)).refusal}")
    shared = [_with_fastest_kernels(design, grid, found) for design in found]
    result = SweepResult(with_front(shared), math.prod(grid.shape))
    if folder is not None:
        _write(folder, list(found), result)
    return result


def _nearest(design: Design, found: Mapping[Design, DesignResult]) -> list[str]:
    """The stored names of the tuned designs that are fewest steps away, the fastest first."""

    def distance(other: Design) -> tuple[int, float]:
        steps = sum(abs(i - j) for i, j in zip(design.position, other.position, strict=True))
        return steps, found[other].cycles or 0

    tuned = sorted((each for each in found if found[each].cycles is not None), key=distance)
    return [target for each in tuned[:_NEIGHBOURS] if (target := found[each].target)]


def _with_result(design: DesignResult, tuned: TuneResult) -> DesignResult:
    design = replace(design, target=tuned.tasks[0].target)
    if missing := [task for task in tuned.tasks if task.cycles is None]:
        return replace(design, error=f"{missing[0].workload}: {missing[0].error}")
    return replace(design, cycles=sum(t.occurrences * (t.cycles or 0) for t in tuned.tasks))


def _with_fastest_kernels(
    design: Design, grid: DesignGrid, found: Mapping[Design, DesignResult]
) -> DesignResult:
    """Kernels made for smaller memories run unchanged in larger ones, in the same cycles."""
    own = found[design]
    smaller = [found[other] for other in found if grid.has_no_more_memory(other, design)]
    best = min([own, *smaller], key=lambda each: each.cycles or math.inf)
    return (
        own if best is own else replace(own, cycles=best.cycles, kernels_of=best.name, error=None)
    )


def _write(folder: Path, designs: Sequence[Design], result: SweepResult) -> None:
    with filling(folder) as draft:
        for design in designs:
            if design.description is not None:
                (draft / design.file_name).write_text(design.text, encoding="utf-8")
        if importlib.util.find_spec("matplotlib") is None:
            _log.warning("The plot needs matplotlib; in the clone, run: pip install '.[report]'")
        elif result.front:
            from tuner.sweeping.plot import plot_svg

            (draft / PLOT).write_text(plot_svg(result), encoding="utf-8")
