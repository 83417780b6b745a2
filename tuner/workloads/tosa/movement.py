"""The TOSA operators that only move elements."""

from dataclasses import replace

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph import basics
from tuner.graph.basics import require
from tuner.graph.formulas import compute, load, numbered
from tuner.workloads.tosa.operation import Converter, Operation


def _pad(op: Operation) -> Buffer:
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
    return basics.pad(op.network, op.tensor(0), np.reshape(amounts, (-1, 2)).tolist(), fill)


def _slice(op: Operation) -> Buffer:
    starts, sizes = op.integers("start", 1), op.integers("size", 2)
    return basics.take_block(op.network, op.tensor(0), starts, sizes)


def _reverse(op: Operation) -> Buffer:
    ranges = [range(extent) for extent in op.shape(0)]
    (axis,) = basics.axes_within([op.integer("axis")], len(ranges))
    ranges[axis] = ranges[axis][::-1]
    return basics.take_ranges(op.network, op.tensor(0), ranges)


def _tile(op: Operation) -> Buffer:
    shape, multiples = op.shape(0), op.integers("multiples", 1)
    require(
        len(multiples) == len(shape) and min(multiples, default=1) > 0,
        "its multiples are not valid",
    )

    def element(*at: Expr) -> Expr:
        return load(op.tensor(0), [i % extent for i, extent in zip(at, shape, strict=True)])

    tiled = [extent * count for extent, count in zip(shape, multiples, strict=True)]
    return op.network.add(compute("tile", numbered(tiled), element))


def _concat(op: Operation) -> Buffer:
    return basics.concat(op.network, [op.tensor(0), *op.operands[1:]], op.integer("axis"))


def _reshape(op: Operation) -> Buffer:
    result = basics.reshape(op.network, op.tensor(0), op.integers("new_shape", 1))
    # Converters put a reshape between a product and its rescale.
    sums = op.origins.sums.get(op.tensor(0))
    if sums and sums.low.ndim <= 1 and ir.shape_of(result)[-1:] == op.shape(0)[-1:]:
        reshaped = op.network.reshape(sums.tensor, ir.shape_of(result))
        op.origins.sums[result] = replace(sums, tensor=reshaped)
    return result


CONVERTERS: dict[str, Converter] = {
    "concat": _concat,
    "identity": lambda op: op.tensor(0),
    "pad": _pad,
    "reshape": _reshape,
    "reverse": _reverse,
    "slice": _slice,
    "tile": _tile,
    "transpose": lambda op: basics.transpose(op.network, op.tensor(0), op.integers("perms", 1)),
}
