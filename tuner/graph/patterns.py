"""Questions about how a stage reads its sources."""

import math
from collections.abc import Sequence

import tvm

from search_spaces import ir
from search_spaces.analysis import is_contraction
from search_spaces.ir import Buffer, Expr
from search_spaces.sizes import largest
from search_spaces.stages import Stage


def elements(buffer: Buffer) -> int:
    return math.prod(ir.shape_of(buffer))


def points(stage: Stage) -> int:
    return math.prod(axis.extent for axis in stage.axes)


def long_axes(shape: Sequence[int]) -> list[int]:
    """The positions of the extents other than 1, which alone decide where an element lies."""
    return [position for position, extent in enumerate(shape) if extent != 1]


def axes_of(load: Expr, stage: Stage) -> list[int] | None:
    """For each long dimension of the source, the position of the axis that runs over all of it.

    None if the load is anything else: a window, a slice, a diagonal or a lookup.
    """
    shape, indices = ir.shape_of(load.source), list(load.indices)
    positions = {axis.var: position for position, axis in enumerate(stage.axes)}
    found: list[int] = []
    for dimension in long_axes(shape):
        position = positions.get(indices[dimension])
        if position is None or position in found or stage.axes[position].extent != shape[dimension]:
            return None
        found.append(position)
    return found


def is_aligned(load: Expr, stage: Stage) -> bool:
    """Whether the source is read whole, or broadcast, in the order of the stage's own axes."""
    axes = axes_of(load, stage)
    return axes is not None and axes == sorted(axes)


def is_one_to_one(load: Expr, stage: Stage) -> bool:
    return elements(load.source) == points(stage) and is_aligned(load, stage)


def reads_plainly(stage: Stage) -> bool:
    return all(axes_of(load, stage) is not None for load in stage.loads)


def is_row_reduction(stage: Stage) -> bool:
    """A sum or maximum along whole axes, as in a softmax, and not over a window or a product."""
    return stage.reducer is not None and not is_contraction(stage) and reads_plainly(stage)


def is_transposition(stage: Stage) -> bool:
    """A copy of a whole buffer, with its axes in any order."""
    return (
        stage.reducer is None
        and isinstance(stage.value, tvm.ir.TensorLoad)
        and elements(stage.value.source) == points(stage)
        and axes_of(stage.value, stage) is not None
    )


def only_moves_data(stage: Stage) -> bool:
    """Padding, slicing, repeating or transposing one buffer."""
    value = stage.value
    if ir.call_name(value) == "if_then_else":
        value = value.args[1]
    return stage.reducer is None and isinstance(value, tvm.ir.TensorLoad) and len(stage.loads) == 1


def matching_runs(before: Sequence[int], after: Sequence[int]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of long axes that hold the same elements before and after a reshape."""
    left, right = long_axes(before), long_axes(after)
    runs = []
    while left:
        old, new = [left.pop(0)], [right.pop(0)]
        while (had := math.prod(before[i] for i in old)) != (
            has := math.prod(after[i] for i in new)
        ):
            if largest(had) < largest(has):
                old.append(left.pop(0))
            else:
                new.append(right.pop(0))
        runs.append((old, new))
    return runs
