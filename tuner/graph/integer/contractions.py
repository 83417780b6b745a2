"""Convolutions and matrix products of 8-bit tensors with zero points.

The sums multiply the stored bytes, which is what dot-product instructions take. What the zero
points contribute is known beforehand wherever the weights are, and joins the bias.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph import basics, layers
from tuner.graph.integer.rescale import Sums
from tuner.graph.integer.scales import Array
from tuner.graph.network import Network
from tuner.graph.shapes import Window


def conv2d(
    network: Network, x: Buffer, zero_point: int, weights: Array, windows: Sequence[Window]
) -> Sums:
    """`x` is NHWC. `weights` are OIHW, less their own zero points. Padding is the real zero."""
    fits_bytes = weights.min() >= -128 and weights.max() <= 127
    stored = network.constant(weights.astype(np.int8 if fits_bytes else np.int16))
    tensor = layers.convolution(network, x, stored, windows, zero_point)
    return _with_bounds(tensor, x, zero_point, weights.reshape(len(weights), -1).T)


def dense(network: Network, x: Buffer, zero_point: int, weights: Array) -> Sums:
    """`x @ weights`, for constant weights that are less their own zero points."""
    excess = excess_over_bytes(weights)
    tensor = layers.matmul(network, x, network.constant((weights - excess).astype(np.int8)))
    if excess.any():
        rows = basics.reduce_axes(network, x, [-1], "sum")
        factors = network.parameter(excess.astype(np.int32))
        tensor = basics.pointwise(
            network, "offset", lambda s, r, f: s + r * f, tensor, rows, factors
        )
    return _with_bounds(tensor, x, zero_point, weights)


def matmul(network: Network, a: Buffer, a_zero: int, b: Buffer, b_zeros: Array | int) -> Sums:
    """NumPy's matmul of `a - a_zero` and `b - b_zeros`, either of which may depend on inputs."""
    if (weights := network.data_of(b)) is not None:
        return dense(network, a, a_zero, centred(weights, b_zeros))
    b_zero = int(np.asarray(b_zeros).item())
    corrections = [
        (basics.reduce_axes(network, operand, [axis], "sum"), zero)
        for operand, axis, zero in ((a, -1, b_zero), (b, -2, a_zero))
        if zero
    ]
    tensor = layers.matmul(network, a, b)
    for totals, zero in corrections:
        factor = network.parameter(np.asarray(zero, np.int32))
        tensor = basics.pointwise(
            network, "offset", lambda s, t, z: s - t * z, tensor, totals, factor
        )
    depth = ir.shape_of(a)[-1]
    reach = np.asarray(depth * 255 * 255)
    return Sums(tensor, np.asarray(depth * a_zero * b_zero), -reach, reach)


def excess_over_bytes(weights: Array) -> Array:
    """What to take from each column to fit it in int8. A column spans at most 256 values."""
    above = np.maximum(weights.max(axis=-2, keepdims=True) - 127, 0)
    return above + np.minimum(weights.min(axis=-2, keepdims=True) + 128, 0)


def centred(weights: Array, zero_points: ArrayLike) -> Array:
    return np.subtract(weights, zero_points, dtype=np.int16)


def _with_bounds(tensor: Buffer, x: Buffer, zero_point: int, weights: Array) -> Sums:
    """`weights` has the terms of one sum in each column."""
    least, most = (limit - zero_point for limit in basics.limits_of(ir.dtype_of(x)))
    positive, negative = (
        part(weights, 0).sum(axis=-2, dtype=np.int64, keepdims=weights.ndim > 2)
        for part in (np.maximum, np.minimum)
    )
    low, high = positive * least + negative * most, positive * most + negative * least
    return Sums(tensor, -zero_point * (positive + negative), low, high)
