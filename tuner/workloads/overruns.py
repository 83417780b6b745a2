"""Finds sizes within its ranges at which a user's function reads outside a buffer.

A ranged kernel skips a statement that would, so it would leave results unwritten at those sizes.
"""

import itertools
from collections.abc import Iterator

import tvm
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Expr
from search_spaces.ranges.tasks import (
    Sizes,
    formula_at,
    loads_with_conditions,
    ranges_of,
    stages_of,
)
from search_spaces.sizes import size_at
from search_spaces.stages import Stage
from search_spaces.task import Task
from tuner.errors import InputError


def check_reads_inside(task: Task, where: str) -> None:
    """Tries the ends of the ranges in every combination. A read under a condition is not tried."""
    if not (ranges := ranges_of(task)):
        return
    for ends in itertools.product(*(size.bounds for size in ranges)):
        sizes = {size.name: end for size, end in zip(ranges, ends, strict=True)}
        for stage in stages_of(task):
            if overrun := next(_overruns(stage, sizes), None):
                at = ", ".join(f"{name}={size}" for name, size in sizes.items())
                raise InputError(f"{where}: at {at}, {overrun}; narrow the ranges")


def _overruns(stage: Stage, sizes: Sizes) -> Iterator[str]:
    if not size_at(stage.work, sizes):
        return
    for load, conditions in loads_with_conditions(stage.value):
        if conditions:
            continue
        shape = [size_at(extent, sizes) for extent in ir.shape_of(load.source)]
        for axis, (index, extent) in enumerate(zip(load.indices, shape, strict=True)):
            yield from (
                f"block {stage.name} reads index {n} on axis {axis} of {load.source.name}, "
                f"whose shape is {shape}"
                for n in _corners(index, stage, sizes)
                if not 0 <= n < extent
            )


def _corners(index: Expr, stage: Stage, sizes: Sizes) -> Iterator[int]:
    """An index's values at the ends of the axes in it. It has none if it depends on data."""
    used, fixed = ir.variables_in(index), formula_at(index, sizes)
    axes = [axis for axis in stage.axes if axis.var in used]
    for ends in itertools.product(*((0, size_at(axis.extent, sizes) - 1) for axis in axes)):
        numbers = {
            axis.var: tirx.const(end, ir.dtype_of(axis.var))
            for axis, end in zip(axes, ends, strict=True)
        }
        value = tvm.sym.Analyzer().simplify(ir.substitute(fixed, numbers))
        if isinstance(value, tirx.IntImm):
            yield int(value)
