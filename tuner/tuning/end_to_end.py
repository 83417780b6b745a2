"""Times a whole model as its users will run it: exported, loaded and called from Python."""

import statistics
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from db import Store
from db.records import StoredTrial
from search_spaces.accelerator.layers.layer import listed_layers
from search_spaces.ranges.buckets import work_at
from search_spaces.ranges.tasks import Sizes
from search_spaces.sizes import size_at
from search_spaces.target import Target
from tuner.errors import TunerError
from tuner.exporting import shared_library
from tuner.exporting.agreement import agree_on_weights
from tuner.exporting.c_arrays import size_name
from tuner.exporting.isolation import run_isolated
from tuner.exporting.job import Job
from tuner.graph.task_graph import Workload
from tuner.measure.timing import time_calls
from tuner.runtime.library import load
from tuner.system.compiler import find_compiler
from tuner.system.faults import Fault
from tuner.system.limits import Limits, Stop
from tuner.system.machine import available_cores
from tuner.system.workers import Worker
from tuner.tuning.simulated_totals import simulated_totals
from tuner.tuning.summary import ModelResult

_TIMING_SECONDS = 0.5
_BUILD_SECONDS_PER_TASK = 0.4


def is_model(workload: Workload) -> bool:
    return len(workload.graph.steps) > 1 or bool(listed_layers(workload.tasks[0].task.original))


def seconds_needed(workload: Workload) -> float:
    cores = min(available_cores(), len(workload.tasks))
    # A bucket's kernel has a version for each remainder.
    builds = len(workload.tasks) + sum(len(each.buckets) for each in workload.ranged)
    timing = 2 * _TIMING_SECONDS * len(_timed_sizes(workload))
    return timing + _BUILD_SECONDS_PER_TASK * builds / cores


def measure_model(
    workload: Workload,
    winners: Mapping[str, StoredTrial | None],
    target: Target,
    store: Store,
    *,
    can_run: bool,
    cc: str | None,
    excluded_variants: Sequence[str] = (),
) -> list[ModelResult]:
    """One result, or one for each of a few sizes. A fault here is a remark and no error."""
    name = workload.source.name
    trials = tuple(winners[each.record.workload_id] for each in workload.tasks)
    if not all(trials):
        return [ModelResult(name, not_run="some tasks have no schedule")]
    if simulated := [trial for trial in trials if trial and trial.record.unit == "cycles"]:
        return [simulated_totals(workload, simulated, target)]
    if not can_run:
        return [ModelResult(name, not_run="only this machine's CPU runs whole models")]
    with tempfile.TemporaryDirectory() as folder, Worker() as worker:
        path = Path(folder) / "model.so"
        try:
            trials, guesses = agree_on_weights(
                workload, target, trials, {}, store, excluded_variants
            )
            job = Job(workload, target, trials, compiler=find_compiler(cc, None), guesses=guesses)
            run_isolated("building it", shared_library.write, job, path)
            slowest = max(trial.cost or 0 for trial in trials if trial)
            limit = Limits().build + 20 * slowest * len(workload.graph.steps)
            results = []
            for sizes in _timed_sizes(workload):
                call = _inputs(workload, sizes)
                seconds = worker.call(limit, Stop(), _time_library, path, call, lock="exclusive")
                where = ", ".join(f"{key}={size}" for key, size in sizes.items())
                results.append(ModelResult(f"{name} at {where}" if where else name, seconds))
            return results
        except (TunerError, Fault, OSError) as error:
            return [ModelResult(name, not_run=str(error))]


def _timed_sizes(workload: Workload) -> list[Sizes]:
    """The lowest, and the largest that the heaviest ranged task was tuned at."""
    ranges = workload.ranges
    lows = {size.name: max(size.low, 1) for size in ranges}
    tuned = [(each, each.buckets[-1].tuned) for each in workload.ranged if each.buckets]
    heaviest = max(tuned, key=lambda pair: work_at(pair[0].task, pair[1]), default=None)
    return [lows] if heaviest is None else [lows, {**lows, **heaviest[1]}]


def _inputs(workload: Workload, sizes: Sizes) -> tuple[list[tuple[int, ...]], dict[str, int]]:
    """The shapes of a call's arrays, and its sizes under the library's names."""
    shapes = [tuple(size_at(n, sizes) for n in each.shape) for each in workload.graph.inputs]
    return shapes, {size_name(size): sizes[size.name] for size in workload.ranges}


def _time_library(path: Path, call: tuple[list[tuple[int, ...]], dict[str, int]]) -> float:
    model, (shapes, sizes) = load(path), call
    # Ones are valid as pixels, masks and token ids alike.
    inputs = [np.ones(shape, spec.dtype) for shape, spec in zip(shapes, model.inputs, strict=True)]
    timings = time_calls(lambda: model(*inputs, **sizes), _TIMING_SECONDS, at_least=3)
    return statistics.median(timings)
