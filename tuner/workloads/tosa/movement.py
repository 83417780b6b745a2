"""The TOSA operators that only move elements."""

import numpy as np

from search_spaces.ir import Buffer, Expr
from tuner.graph.errors import require
from tuner.graph.formulas import compute, load, numbered
from tuner.graph.operators.movement import Concat, Pad, Slice
from tuner.graph.shapes import Span, axes_within
from tuner.workloads.tosa.operation import Converter, TosaOperation


def _pad(op: TosaOperation) -> Buffer:
    amounts = op.integers("padding", 1)
    require(len(amounts) == 2 * len(op.shape(0)), "its padding does not suit its input")
    if len(op.operands) > 2:
        fills = op.constant(2, "a filling")
        require(
            fills.size == 1 and str(fills.dtype) == op.dtype, "its filling does not suit its input"
        )
        fill = fills.item()
    else:
        fill = op.zero_point("input_zp", 2, op.dtype)
    return op.builder.add(Pad(np.reshape(amounts, (-1, 2)).tolist(), fill), op.tensor(0))


def _slice(op: TosaOperation) -> Buffer:
    starts, sizes = op.integers("start", 1), op.integers("size", 2)
    return op.builder.take_block(op.tensor(0), starts, sizes)


def _reverse(op: TosaOperation) -> Buffer:
    ranges = [Span(0, extent) for extent in op.shape(0)]
    (axis,) = axes_within([op.integer("axis")], len(ranges))
    ranges[axis] = Span.sliced(op.shape(0)[axis], None, None, -1)
    return op.builder.add(Slice(tuple(ranges)), op.tensor(0))


def _tile(op: TosaOperation) -> Buffer:
    shape, multiples = op.shape(0), op.integers("multiples", 1)
    require(
        len(multiples) == len(shape) and min(multiples, default=1) > 0,
        "its multiples are not valid",
    )

    def element(*at: Expr) -> Expr:
        return load(op.tensor(0), [i % extent for i, extent in zip(at, shape, strict=True)])

    tiled = [extent * count for extent, count in zip(shape, multiples, strict=True)]
    return op.builder.formula(compute("tile", numbered(tiled), element))


def _concat(op: TosaOperation) -> Buffer:
    return op.builder.add(Concat(op.integer("axis")), op.tensor(0), *op.operands[1:])


def _reshape(op: TosaOperation) -> Buffer:
    return op.builder.reshape(op.tensor(0), op.integers("new_shape", 1))


CONVERTERS: dict[str, Converter] = {
    "concat": _concat,
    "identity": lambda op: op.tensor(0),
    "pad": _pad,
    "reshape": _reshape,
    "reverse": _reverse,
    "slice": _slice,
    "tile": _tile,
    "transpose": lambda op: op.builder.transpose(op.tensor(0), op.integers("perms", 1)),
}
