"""Convolutions, matrix products and their bias."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph import basics, layers
from tuner.graph.errors import Unsupported, require
from tuner.graph.integer import contractions
from tuner.graph.integer.scales import Array
from tuner.graph.operators.base import Lowering, Operator
from tuner.graph.shapes import (
    ValueType,
    Window,
    broadcast,
    check_product,
    fixed,
    sum_dtype,
    window_positions,
)


@dataclass(frozen=True, eq=False)
class ZeroPoints:
    """The zero points of a quantized product. Those of the weights broadcast against them."""

    input: int
    weights: Array | int = 0


@dataclass(frozen=True, eq=False)
class Conv(Operator):
    """A convolution of an image (batch, *spatial, channels) with weights (out, in, *taps).

    Those are the orders of the axes, not of memory. There is a window for each spatial axis, and
    the weights' channels give the number of groups. With `zero_points`, the weights are constant.
    """

    windows: tuple[Window, ...]
    zero_points: ZeroPoints | None = None

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        x, w = operands
        sizes = window_positions(x.shape, self.windows)
        if len(sizes) > (2 if self.zero_points else 4):
            raise Unsupported(f"over {len(sizes)} axes")
        channels, filters, depth = fixed([x.shape[-1], *w.shape[:2]])
        groups, left = divmod(channels, depth)
        fault = f"its weights do not suit the {channels} channels of its input"
        require(groups and not left and filters % groups == 0, fault)
        return ValueType((x.shape[0], *sizes, filters), sum_dtype(x.dtype))

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        network, (x, w) = lowering.network, operands
        if len(self.windows) == 1:  # a signal is an image of one row
            x = network.reshape(x, np.insert(ir.shape_of(x), 1, 1).tolist())
            w = network.reshape(w, np.insert(ir.shape_of(w), 2, 1).tolist())
            image = replace(self, windows=(Window(1), *self.windows)).lower(lowering, [x, w])
            return network.reshape(image, np.delete(ir.shape_of(image), 1).tolist())
        if (zeros := self.zero_points) is None:
            return layers.convolution(network, x, w, self.windows)
        if (data := network.data_of(w)) is None:
            raise Unsupported("with weights computed from an input")
        weights = contractions.centred(data, zeros.weights)
        return lowering.tensor_of(
            contractions.conv2d(network, x, zeros.input, weights, self.windows)
        )


@dataclass(frozen=True, eq=False)
class MatMul(Operator):
    """NumPy's matmul. With `zero_points`, it multiplies 8-bit operands less their zero points."""

    zero_points: ZeroPoints | None = None

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        a, b = (operand.shape for operand in operands)
        check_product(
            a if len(a) > 1 or self.zero_points else (1, *a),
            b if len(b) > 1 or self.zero_points else (*b, 1),
        )
        shape = (*broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))
        return ValueType(shape, sum_dtype(operands[0].dtype))

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        network, (a, b), zeros = lowering.network, operands, self.zero_points
        if zeros is None:
            return layers.matmul(network, a, b)
        return lowering.tensor_of(contractions.matmul(network, a, zeros.input, b, zeros.weights))


@dataclass(frozen=True, eq=False)
class BiasAdd(Operator):
    """The addition of a vector along the last axis. The bias of integer sums is constant."""

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        x, bias = operands
        require(bias.shape in ((1,), x.shape[-1:]), "its bias does not suit its weights")
        return x

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        x, bias = operands
        if "int" in ir.dtype_of(x) and (data := lowering.network.data_of(bias)) is not None:
            return lowering.tensor_of(lowering.sums_of(x).plus(data))
        return basics.pointwise(lowering.network, "bias", operator.add, x, bias)
