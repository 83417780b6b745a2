"""Times a whole model as its users will run it: exported, loaded and called from Python."""

import statistics
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from db.records import StoredTrial
from search_spaces.accelerator.layers.layer import listed_layers
from search_spaces.target import Target
from tuner.errors import TunerError
from tuner.exporting import shared_library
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
    return 2 * _TIMING_SECONDS + _BUILD_SECONDS_PER_TASK * len(workload.tasks) / cores


def measure_model(
    workload: Workload,
    winners: Mapping[str, StoredTrial | None],
    target: Target,
    *,
    can_run: bool,
    cc: str | None,
) -> ModelResult:
    """Tuning has succeeded by now, so a fault here is a remark and no error."""
    name = workload.source.name
    trials = tuple(winners[each.record.workload_id] for each in workload.tasks)
    if not all(trials):
        return ModelResult(name, not_run="some tasks have no schedule")
    if simulated := [trial for trial in trials if trial and trial.record.unit == "cycles"]:
        return simulated_totals(workload, simulated, target)
    if not can_run:
        return ModelResult(name, not_run="only this machine's CPU runs whole models")
    with tempfile.TemporaryDirectory() as folder, Worker() as worker:
        path = Path(folder) / "model.so"
        try:
            job = Job(workload, target, trials, compiler=find_compiler(cc, None))
            run_isolated("building it", shared_library.write, job, path)
            slowest = max(trial.cost or 0 for trial in trials if trial)
            limit = Limits().build + 20 * slowest * len(workload.graph.steps)
            seconds = worker.call(limit, Stop(), _time_library, path, lock="exclusive")
        except (TunerError, Fault, OSError) as error:
            return ModelResult(name, not_run=str(error))
    return ModelResult(name, seconds)


def _time_library(path: Path) -> float:
    model = load(path)
    # Ones are valid as pixels, masks and token ids alike.
    inputs = [np.ones(spec.shape, spec.dtype) for spec in model.inputs]
    return statistics.median(time_calls(lambda: model(*inputs), _TIMING_SECONDS, at_least=3))
