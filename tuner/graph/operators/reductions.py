"""Pooling, reductions along whole axes, normalizations and softmax."""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer
from search_spaces.stages import Reducer
from tuner.graph import basics, layers
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import literal
from tuner.graph.integer import pooling, softmax
from tuner.graph.integer.scales import OutputQuantization
from tuner.graph.operators.base import Lowering, Operator
from tuner.graph.shapes import (
    ValueType,
    Window,
    axes_within,
    sum_dtype,
    window_counts,
    window_positions,
)


@dataclass(frozen=True, eq=False)
class Pooling(Operator):
    """The maximum, sum or mean of each window of an image whose channels come last.

    Padding does not count. An integer sum is that of the values less `zero_point`. An integer mean
    is that of the stored values, with halves going away from zero.
    """

    kind: Literal["max", "sum", "mean"]
    windows: tuple[Window, ...]
    zero_point: int = 0

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        (x,) = operands
        sizes = window_positions(x.shape, self.windows)
        if self.kind == "mean":
            window_counts(x.shape, self.windows)
        is_summed = self.kind == "sum" or (self.kind == "mean" and "float" in x.dtype)
        dtype = sum_dtype(x.dtype) if is_summed else x.dtype
        return ValueType((x.shape[0], *sizes, x.shape[-1]), dtype)

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        network, (x,) = lowering.network, operands
        dtype = ir.dtype_of(x)
        if self.kind == "max":
            return basics.pool(network, x, self.windows, "max")
        if "float" not in dtype and self.kind == "mean":
            return pooling.rounded_average(network, x, self.windows)
        if "float" not in dtype:
            return lowering.tensor_of(
                pooling.window_sums(network, x, self.zero_point, self.windows)
            )
        total = basics.pool(network, x, self.windows, "sum")
        if self.kind == "sum":
            return total
        counts = network.constant(
            window_counts(ir.shape_of(x), self.windows).astype(sum_dtype(dtype))
        )
        return basics.pointwise(network, "mean", operator.truediv, total, counts)


@dataclass(frozen=True, eq=False)
class Reduce(Operator):
    """A reduction along whole axes, which stay with an extent of 1 if it `keeps_axes`.

    With `zero_point`, it is the sum of an 8-bit tensor less that.
    """

    reducer: Reducer
    axes: tuple[int, ...]
    zero_point: int | None = None
    keeps_axes: bool = True

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        (x,) = operands
        axes = axes_within(self.axes, len(x.shape))
        kept = [axis for axis in range(len(x.shape)) if self.keeps_axes or axis not in axes]
        shape = tuple(1 if axis in axes else x.shape[axis] for axis in kept)
        return ValueType(shape, sum_dtype(x.dtype) if self.reducer == "sum" else x.dtype)

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        network, (x,) = lowering.network, operands
        if self.zero_point is None:
            return basics.reduce_axes(
                network, x, self.axes, self.reducer, keeps_axes=self.keeps_axes
            )
        return lowering.tensor_of(pooling.axis_sums(network, x, self.zero_point, self.axes))


@dataclass(frozen=True, eq=False)
class Mean(Operator):
    """The mean along whole axes, in the type of their sum. That of integers rounds towards zero."""

    axes: tuple[int, ...]
    keeps_axes: bool = True

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        return Reduce("sum", self.axes, keeps_axes=self.keeps_axes).infer(operands)

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        network, (x,), keeps = lowering.network, operands, self.keeps_axes
        total = basics.reduce_axes(network, x, self.axes, "sum", keeps_axes=keeps, name="mean")
        count, dtype = math.prod(ir.shape_of(x)[axis] for axis in self.axes), ir.dtype_of(total)
        divisor = literal(1 if count == 0 and "int" in dtype else count, dtype)
        return basics.pointwise(
            network, "mean", lambda value: tirx.Div(value, divisor), total, as_relax=True
        )


@dataclass(frozen=True, eq=False)
class BatchNorm(Operator):
    """A batch normalization. Its operands are the input, gamma, beta, the mean and the variance."""

    axis: int
    epsilon: float

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        return operands[0]

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        x, *statistics = operands
        return layers.batch_norm(lowering.network, x, statistics, self.axis, self.epsilon)


@dataclass(frozen=True, eq=False)
class LayerNorm(Operator):
    """A layer normalization. Gamma follows the input if it `scales`, and beta if it `shifts`."""

    axes: tuple[int, ...]
    epsilon: float
    scales: bool
    shifts: bool

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        return operands[0]

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        gamma, beta = operands[1] if self.scales else None, operands[-1] if self.shifts else None
        return layers.layer_norm(
            lowering.network, operands[0], gamma, beta, self.axes, self.epsilon
        )


@dataclass(frozen=True, eq=False)
class Softmax(Operator):
    """The softmax of a float tensor along an axis, or its logarithm.

    With `beta`, it is LiteRT's: that of `beta` times the tensor, along the last axis.
    """

    beta: float | None = None
    axis: int = -1
    is_log: bool = False

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        require(operands[0].shape, "its input has no axis")
        return operands[0]

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        network, (x,) = lowering.network, operands
        if self.beta is None:
            return layers.softmax(network, x, self.axis % len(x.shape), is_log=self.is_log)
        beta = literal(self.beta, ir.dtype_of(x))
        top = basics.reduce_axes(network, x, [-1], "max")
        powers = basics.pointwise(network, "exp", lambda v, m: tirx.exp((v - m) * beta), x, top)
        total = basics.reduce_axes(network, powers, [-1], "sum")
        return basics.pointwise(network, "softmax", operator.truediv, powers, total)


@dataclass(frozen=True, eq=False)
class QuantizedSoftmax(Operator):
    """The softmax along the last axis of an 8-bit tensor whose scale is `step`.

    With `result_step`, it is the true softmax, rounded once. Without, it is LiteRT's reference
    kernel, whose result counts 256ths from the least value of its type.
    """

    step: float
    output: OutputQuantization
    result_step: float | None = None

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        require(operands[0].shape, "its input has no axis")
        if self.result_step is None and self.step <= 2.0**-26:
            raise Unsupported("with a scale below 2**-26")
        if self.result_step is not None and self.result_step < 2.0**-20:
            raise Unsupported("with a scale below 2**-20")
        return ValueType(operands[0].shape, self.output.dtype)

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        network, (x,) = lowering.network, operands
        if self.result_step is None:
            return softmax.softmax(network, x, self.step, self.output.dtype)
        return softmax.softmax_to_scale(network, x, self.step, self.result_step, self.output)
