"""Reductions and scans along whole axes, and the softmax."""

import math
from collections.abc import Sequence

from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from search_spaces.stages import Reducer
from tuner.graph.formulas import literal, load
from tuner.graph.operators.reductions import Mean, Reduce, Softmax
from tuner.graph.operators.scan import Scan
from tuner.graph.operators.selection import ArgExtreme
from tuner.graph.shapes import axes_within
from tuner.workloads.onnx.converters.activations import is_float, like
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.table import converter

# The operator that comes before each reduction, its reducer, and the operator after it.
_REDUCTIONS: dict[str, tuple[str | None, Reducer, str | None]] = {
    "ReduceSum": (None, "sum", None),
    "ReduceProd": (None, "product", None),
    "ReduceMax": (None, "max", None),
    "ReduceMin": (None, "min", None),
    "ReduceL1": ("Abs", "sum", None),
    "ReduceL2": ("Square", "sum", "Sqrt"),
    "ReduceSumSquare": ("Square", "sum", None),
    "ReduceLogSum": (None, "sum", "Log"),
}


@converter(*_REDUCTIONS, "ReduceMean", "ReduceLogSumExp")
def _reduce(
    node: OnnxNode, *, axes: Sequence[int] = (), keepdims: int = 1, noop_with_empty_axes: int = 0
) -> Buffer:
    builder, x, rank = node.builder, node.wide(), len(node.shape())
    given = node.integers(1, "axes", axes) or ([] if noop_with_empty_axes else range(rank))
    over, keeps = tuple(sorted(set(axes_within(given, rank)))), bool(keepdims)
    if node.op_type == "ReduceMean":
        # ONNX leaves the mean of nothing open, and onnxruntime gives zero.
        is_empty = any(node.shape()[axis] == 0 for axis in over)
        mean = Reduce("sum", over, keeps_axes=keeps) if is_empty else Mean(over, keeps)
        return node.narrow(builder.add(mean, x))
    if node.op_type == "ReduceLogSumExp":
        return node.narrow(_log_sum_exp(node, _real(node, x), over, keeps))
    before, reducer, after = _REDUCTIONS[node.op_type]
    x = builder.cast(x, "uint8") if node.dtype() == "bool" else x
    if before:
        x = node.apply("Mul", x, x) if before == "Square" else node.apply(before, x)
    x = builder.add(Reduce(reducer, over, keeps_axes=keeps), x) if over else x
    return node.narrow(node.apply(after, _real(node, x)) if after else x)


def _real(node: OnnxNode, x: Buffer) -> Buffer:
    return x if is_float(x) else node.builder.cast(x, "float64")


def _log_sum_exp(node: OnnxNode, x: Buffer, axes: tuple[int, ...], keeps_axes: bool) -> Buffer:
    """The maximum comes off first, unless it is infinite, which would leave NaN."""

    def finite(top: Expr) -> Expr:
        return tirx.Select(tirx.abs(top) < like(math.inf, top), top, like(0, top))

    builder = node.builder
    top = builder.elementwise("shift", finite, builder.add(Reduce("max", axes), x))
    total = builder.add(Reduce("sum", axes), node.apply("Exp", node.apply("Sub", x, top)))
    result = node.apply("Add", node.apply("Log", total), top)
    return result if keeps_axes or not axes else node.apply("Squeeze", result, list(axes))


@converter("ArgMax", "ArgMin")
def _arg_extreme(
    node: OnnxNode, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> Buffer:
    operator = ArgExtreme(
        "max" if node.op_type == "ArgMax" else "min", axis, bool(select_last_index)
    )
    found = node.builder.add(operator, node.wide())
    return found if keepdims else node.apply("Squeeze", found, [axis])


@converter("Softmax", "LogSoftmax", "Hardmax")
def _softmax(node: OnnxNode, *, axis: int | None = None) -> Buffer:
    builder, x, shape, is_old = node.builder, node.wide(), node.shape(), node.opset < 13
    along = node.axis((1 if is_old else -1) if axis is None else axis)
    if is_old:  # a row was everything from the axis on
        x, along = builder.reshape(x, (math.prod(shape[:along]), math.prod(shape[along:]))), 1
    if node.op_type == "Hardmax":
        result = _hardmax(node, x, along)
    else:
        result = builder.add(Softmax(None, along, is_log=node.op_type == "LogSoftmax"), x)
    return builder.reshape(node.narrow(result), shape)


def _hardmax(node: OnnxNode, x: Buffer, axis: int) -> Buffer:
    first = node.builder.add(ArgExtreme("max", axis), x)

    def element(*at: Expr) -> Expr:
        is_first = tirx.EQ(load(first, [*at[:axis], 0, *at[axis + 1 :]]), at[axis])
        return tirx.Select(is_first, literal(1, ir.dtype_of(x)), literal(0, ir.dtype_of(x)))

    return node.builder.compute("hardmax", node.builder.shape(x), element)


@converter("CumSum", "CumProd")
def _scan(node: OnnxNode, *, exclusive: int = 0, reverse: int = 0) -> Buffer:
    axis, options = node.integer(1, "an axis"), (bool(exclusive), bool(reverse))
    scan = Scan("sum" if node.op_type == "CumSum" else "product", axis, *options)
    return node.narrow(node.builder.add(scan, node.wide()))
