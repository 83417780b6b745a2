"""Adds up a model's simulated cycles, and says how much of them the host and the array work."""

from collections.abc import Sequence

from db.records import BASELINE_SPACE, StoredTrial
from search_spaces.accelerator.c_source import host_cycles
from search_spaces.accelerator.host import HostSpace
from search_spaces.accelerator.layers.layer import listed_layers
from search_spaces.analysis import is_contraction
from search_spaces.errors import NotApplicable, SpaceError
from search_spaces.target import Target
from search_spaces.task import Task
from tuner.graph.task_graph import Workload
from tuner.schedules.results import candidate_of
from tuner.tuning.summary import ModelResult


def simulated_totals(
    workload: Workload, trials: Sequence[StoredTrial], target: Target
) -> ModelResult:
    """Each kernel waits for the chip before it returns, so a model's cycles are its steps' sum."""
    description, name = target.accelerator, workload.source.name
    assert description is not None
    cycles = on_host = products = 0.0
    for distinct, trial in zip(workload.tasks, trials, strict=True):
        uses, cost = len(distinct.steps), trial.cost or 0
        cycles += uses * cost
        if trial.record.space in (BASELINE_SPACE, HostSpace.name):
            on_host += uses * cost
            continue
        try:
            kernel = candidate_of(trial).program(distinct.task, target).kernel
        except SpaceError as error:
            return ModelResult(name, not_run=str(error))
        on_host += uses * host_cycles(description, kernel)
        products += uses * _products(distinct.task)
    peak = description.peak_products
    use = products / (peak * cycles) if peak else None
    return ModelResult(name, cycles=cycles, host_share=on_host / cycles, array_use=use)


def _products(task: Task) -> int:
    if layers := listed_layers(task.func):
        return sum(layer.products for layer in layers)
    try:
        return max((stage.work for stage in task.stages if is_contraction(stage)), default=0)
    except NotApplicable:
        return 0
