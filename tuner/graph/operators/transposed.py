"""Transposed convolutions, which are computed without inserting zeros between the pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from search_spaces.variants.v2.transposed import TransposedAxis, overlap_add
from tuner.graph.errors import require
from tuner.graph.formulas import compute, load, numbered
from tuner.graph.integer.rescale import Sums
from tuner.graph.loop_nests import widened
from tuner.graph.operators.base import Lowering, Operator
from tuner.graph.operators.products import Conv, ZeroPoints
from tuner.graph.shapes import ValueType, Window, fixed, sum_dtype


@dataclass(frozen=True, eq=False)
class ConvTranspose(Operator):
    """A transposed convolution of an image (batch, *spatial, channels), of any spatial rank.

    The weights are (out, in, *taps), as for `Conv`, and are not flipped: along each axis, pixel
    `i` times tap `t` is added to position `i * stride + t * dilation - before`. A window's
    `before` and `after` are cut off the result. A negative amount, such as an output padding,
    adds zeros. With `zero_points`, the weights are constant.
    """

    windows: tuple[Window, ...]
    zero_points: ZeroPoints | None = None

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        x, w = operands
        require(len(x.shape) == len(self.windows) + 2, f"its input {x.shape} is not an image")
        is_valid = all(min(each.taps, each.stride, each.dilation) > 0 for each in self.windows)
        taps = tuple(window.taps for window in self.windows)
        require(is_valid and w.shape[2:] == taps, "its window is not valid")
        channels, filters, depth = fixed([x.shape[-1], *w.shape[:2]])
        groups, left = divmod(channels, depth)
        fault = f"its weights do not suit the {channels} channels of its input"
        require(groups and not left and filters % groups == 0, fault)
        sizes = self._sizes(fixed(x.shape[1:-1]))
        require(min(sizes) > 0, "its padding leaves no result")
        return ValueType((x.shape[0], *sizes, filters), sum_dtype(x.dtype))

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        """Multiplies each pixel by every tap, and then adds up the products that overlap."""
        network, (x, w), zeros = lowering.network, operands, self.zero_points
        (batch, *image, channels), (filters, depth, *taps) = ir.shape_of(x), ir.shape_of(w)
        groups, count = channels // depth, math.prod(taps)
        per_group = filters // groups
        reach = None
        if zeros is not None and (data := network.data_of(w)) is not None:
            w = network.constant(centred := np.subtract(data, zeros.weights, dtype=np.int16))
            reach = 255 * np.abs(centred).reshape(filters, -1).sum(1, np.int64).max()
            zeros = ZeroPoints(zeros.input)
        w = network.transpose(network.reshape(w, [groups, per_group, depth, count]), [0, 3, 1, 2])
        if is_depthwise := depth == 1 and zeros is None:
            # Its products sum nothing, so storing them would cost more than making them.
            w = network.transpose(network.reshape(w, [groups, count, per_group]), [1, 0, 2])
            w = network.reshape(w, [*taps, groups, per_group])
        else:
            w = network.reshape(w, [count * filters, depth, 1, 1])
            pixels = network.reshape(x, [1, 1, batch * math.prod(image), channels])
            products = Conv((Window(1), Window(1)), zeros).lower(lowering, [pixels, w])
            products = network.reshape(products, [batch, *image, groups, *taps, per_group])

        def product(n: Expr, at: Sequence[Expr], group: Expr, tap: Sequence[Expr], k: Expr) -> Expr:
            if is_depthwise:
                return widened(load(x, [n, *at, group])) * widened(load(w, [*tap, group, k]))
            return load(products, [n, *at, group, *tap, k])

        axes = [
            TransposedAxis(extent, each.taps, each.stride, each.dilation, each.before)
            for extent, each in zip(image, self.windows, strict=True)
        ]

        def element(n: Expr, *at: Expr) -> Expr:
            *positions, group, k = at
            return overlap_add(axes, positions, lambda i, t: product(n, i, group, t, k))

        sizes = self._sizes(image)
        extents = numbered([batch, *sizes, groups, per_group])
        result = network.add(compute("overlap_add", extents, element), keep_order=True)
        result = network.reshape(result, [batch, *sizes, filters])
        if reach is not None:  # with bounds, a requantization can stay in 32 bits
            lowering.sums[result] = Sums(result, np.zeros((), np.int64), -reach, reach)
        return result

    def _sizes(self, image: Sequence[int]) -> list[int]:
        return [
            (n - 1) * w.stride + (w.taps - 1) * w.dilation + 1 - w.before - w.after
            for n, w in zip(image, self.windows, strict=True)
        ]
