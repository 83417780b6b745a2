"""Makes one matrix product of several that multiply the same input by constant weights."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import tvm
import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Expr
from search_spaces.stages import Stage
from tuner.graph.formulas import load, reduce
from tuner.graph.stage_graph import StageGraph


def merge_projections(
    flow: StageGraph, products: Sequence[Stage]
) -> tuple[Stage, list[Stage]] | None:
    """The merged product, and for each of at least two that it replaces, a slice in its place."""
    plain = [stage for stage in products if _is_projection(flow, stage)]
    sets = ([other for other in plain if _read_alike(flow, one, other)] for one in plain)
    if len(merged := max(sets, key=len, default=[])) < 2:
        return None
    first, tables = merged[0], [flow.data[stage.value.b.source] for stage in merged]
    weights = flow.constant(np.concatenate(tables, axis=1))
    *rows, columns = first.spatial_axes
    (depth,) = first.reducing_axes

    def term(*at: Expr) -> Expr:
        *row, column, k = at
        places = dict(zip([axis.var for axis in (*rows, depth)], [*row, k], strict=True))
        return ir.substitute(first.value.a, places) * load(weights, [k, column])

    extents = {axis.name: axis.extent for axis in rows} | {columns.name: ir.shape_of(weights)[1]}
    whole = reduce("matmul", extents, {depth.name: depth.extent}, term)
    slices, start = [], 0
    for stage, table in zip(merged, tables, strict=True):
        *row, column = (axis.var for axis in stage.spatial_axes)
        element = load(whole.buffer, [*row, column + start])
        slices.append(
            replace(stage, axes=stage.spatial_axes, value=element, reducer=None, init=None)
        )
        start += table.shape[1]
    return whole, slices


def _is_projection(flow: StageGraph, stage: Stage) -> bool:
    """Whether it is `x[..., k] * w[k, column]` for a constant `w`."""
    if (
        stage.reducer != "sum"
        or len(stage.reducing_axes) != 1
        or not isinstance(stage.value, tirx.Mul)
    ):
        return False
    x, w = stage.value.a, stage.value.b
    column, k = stage.spatial_axes[-1].var, stage.reducing_axes[0].var
    return (
        all(isinstance(each, tvm.ir.TensorLoad) for each in (x, w))
        and w.source in flow.data
        and tvm_ffi.structural_equal(list(w.indices), [k, column])
        and ir.shape_of(w.source) == (stage.reducing_axes[0].extent, stage.spatial_axes[-1].extent)
        and column not in ir.variables_in(x)
    )


def _read_alike(flow: StageGraph, one: Stage, other: Stage) -> bool:
    x, y = one.value.a, other.value.a
    if len(one.axes) != len(other.axes) or ir.shape_of(x.source) != ir.shape_of(y.source):
        return False
    same_axes = {b.var: a.var for a, b in zip(one.axes, other.axes, strict=True)}
    return (
        flow.storage(x.source).same_as(flow.storage(y.source))
        and ir.shape_of(one.buffer)[:-1] == ir.shape_of(other.buffer)[:-1]
        and one.reducing_axes[0].extent == other.reducing_axes[0].extent
        and tvm_ffi.structural_equal(x.indices, ir.substitute(y.indices, same_axes))
    )
