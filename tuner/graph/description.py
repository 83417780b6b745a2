"""What the database keeps about a task: its identity, a label, its work and its sizes."""

import math
from collections.abc import Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from db.records import WorkloadRecord
from search_spaces import ir
from search_spaces.accelerator.layers.layer import listed_layers
from search_spaces.analysis import is_contraction
from search_spaces.errors import NotApplicable
from search_spaces.normal_form import normal_form
from search_spaces.stages import Stage
from search_spaces.task import RewrittenTask, Task
from tuner.graph.identity import family_id, workload_id
from tuner.graph.labels import label_of_function, label_of_stages
from tuner.graph.offload.labels import label_of_layers
from tuner.graph.patterns import points

ARITHMETIC = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.Max, tirx.Min)


def describe(task: Task) -> WorkloadRecord:
    try:
        stages = _stages_as_named(task)
    except NotApplicable:
        nests = _loop_nests(task.original.body, ())
        extents = max((extents for extents, _ in nests), key=math.prod, default=())
        flops = sum(math.prod(extents) * _operations(value) for extents, value in nests)
        label = label_of_function(task)
    else:
        heaviest = max(reversed(stages), key=_weight)
        extents = tuple(axis.extent for axis in heaviest.axes)
        flops, label = _flops(stages), label_of_stages(stages, heaviest, task)
    if layers := listed_layers(task.original):
        label = label_of_layers(layers, ir.dtype_of(task.original.params[0]))
        flops = 2 * sum(layer.products for layer in layers) or flops
    return WorkloadRecord(workload_id(task), label, flops, family_id(task), extents)


def _stages_as_named(task: Task) -> Sequence[Stage]:
    """The normal form, in which no inserted zero counts as work, under the author's names."""
    return normal_form(RewrittenTask(task.original, task.constants)).task.stages


def _weight(stage: Stage) -> tuple[bool, bool, int]:
    # The padded input of a strided convolution can have more points than its sum has.
    return is_contraction(stage), bool(stage.reducer), points(stage)


def _flops(stages: Sequence[Stage]) -> int:
    """Two for each multiply-add, as libraries count. Without any, one for each operation."""
    if contractions := [stage for stage in stages if is_contraction(stage)]:
        return 2 * sum(map(points, contractions))
    return sum(points(stage) * (_operations(stage.value) + bool(stage.reducer)) for stage in stages)


def _operations(value: ir.Expr) -> int:
    """The arithmetic on elements, without that on indices and conditions."""
    if isinstance(value, ARITHMETIC):
        return 1 + _operations(value.a) + _operations(value.b)
    if isinstance(value, tirx.Cast):
        return _operations(value.value)
    if isinstance(value, tirx.Select):
        return max(_operations(value.true_value), _operations(value.false_value))
    if ir.call_name(value) == "if_then_else":
        return max(map(_operations, list(value.args)[1:]))
    if isinstance(value, tvm.ir.Call):
        return 1 + sum(map(_operations, value.args))
    return 0


def _loop_nests(statement: Any, extents: tuple[int, ...]) -> list[tuple[tuple[int, ...], ir.Expr]]:
    """Each stored value, with the extents of the loops around it."""
    if isinstance(statement, tirx.BufferStore):
        return [(extents, statement.value)]
    if isinstance(statement, s_tir.SBlockRealize):
        return _loop_nests(statement.block.body, extents)
    if isinstance(statement, tirx.For) and isinstance(statement.extent, tirx.IntImm):
        extents = (*extents, int(statement.extent))
    children = [getattr(statement, name, None) for name in ("body", "then_case")]
    children += getattr(statement, "seq", [])
    return [nest for child in children if child is not None for nest in _loop_nests(child, extents)]
