"""Sums and averages of 8-bit tensors, over windows or whole axes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from tuner.graph import basics
from tuner.graph.integer.rescale import Sums, saturated
from tuner.graph.network import Network
from tuner.graph.shapes import Window, window_counts


def window_sums(network: Network, x: Buffer, zero_point: int, windows: Sequence[Window]) -> Sums:
    """Of an NHWC image less its zero point. Padding adds nothing."""
    sums = Sums.of(x, zero_point, math.prod(window.taps for window in windows))
    return replace(sums, tensor=basics.pool(network, x, windows, "sum", zero_point))


def axis_sums(network: Network, x: Buffer, zero_point: int, axes: Sequence[int]) -> Sums:
    """Of a tensor less its zero point."""
    total = basics.reduce_axes(network, x, axes, "sum")
    count = math.prod(ir.shape_of(x)) // math.prod(ir.shape_of(total))
    return replace(Sums.of(x, zero_point, count), tensor=total)


def rounded_average(network: Network, x: Buffer, windows: Sequence[Window]) -> Buffer:
    """The mean of the stored values in each window, with halves going away from zero."""

    def formula(total: Expr, count: Expr) -> Expr:
        nudged = tirx.Select(total < 0, total - (count >> 1), total + (count >> 1))
        return saturated(tirx.truncdiv(nudged, count), ir.dtype_of(x))

    counts = network.constant(window_counts(ir.shape_of(x), windows).astype(np.int32))
    return basics.pointwise(
        network, "mean", formula, basics.pool(network, x, windows, "sum"), counts
    )
