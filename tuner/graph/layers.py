"""The stages and the layouts of convolutions, products and normalizations."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr
from search_spaces.stages import Reducer, Stage
from tuner.graph import loop_nests
from tuner.graph.formulas import broadcast_load, compute, literal, load, numbered, reduce
from tuner.graph.network import Network
from tuner.graph.shapes import Window, broadcast

# An image with no more channels than this is read where it lies: there is nothing to vectorize.
FEW_CHANNELS = 4


def convolution(
    network: Network, x: Buffer, w: Buffer, windows: Sequence[Window], fill: int = 0
) -> Buffer:
    """The channels of `x` and the result come last, in memory too. `w` is (out, in, *taps).

    Padding holds `fill`.
    """
    groups = ir.shape_of(x)[-1] // ir.shape_of(w)[1]
    is_padded = any(window.before or window.after for window in windows)
    if not is_padded and ir.shape_of(x)[-1] > FEW_CHANNELS:
        x = network.row_major(x)
    axes, taps = loop_nests.window_letters(len(windows))
    letters = {"x_axes": f"n{axes}c", "w_axes": f"kc{taps}", "result_axes": f"n{axes}k"}
    stages = loop_nests.convolution(x, w, windows, groups=groups, fill=fill, **letters)
    return network.add(*stages, keep_order=True)


def matmul(network: Network, a: Buffer, b: Buffer) -> Buffer:
    """NumPy's matmul. The rows of a whole batch meet one matrix in a single product."""
    left, right = ir.shape_of(a), ir.shape_of(b)
    batch = broadcast(left[:-2], right[:-2])
    shape = (*batch, *left[-2:-1], *(right[-1:] if len(right) > 1 else ()))
    left = left if len(left) > 1 else (1, *left)
    right = right if len(right) > 1 else (*right, 1)
    if math.prod(right[:-2]) == 1:
        batch, left, right = (), (math.prod(left[:-1]), left[-1]), right[-2:]

    def without_unit_batch(full: Sequence[int]) -> list[int]:
        leading = [1] * (len(batch) + 2 - len(full)) + list(full[:-2])
        return [n for n, whole in zip(leading, batch, strict=True) if whole != 1] + list(full[-2:])

    a = network.reshape(a, without_unit_batch(left))
    b = network.reshape(b, without_unit_batch(right))
    product = loop_nests.matmul(a, b, [extent for extent in batch if extent != 1])
    return network.reshape(network.add(product, keep_order=True), shape)


def batch_norm(
    network: Network, x: Buffer, statistics: Sequence[Buffer], axis: int, epsilon: float
) -> Buffer:
    """`statistics` are gamma, beta, the mean and the variance."""
    gamma, beta, mean, variance = statistics
    shape, floor = ir.shape_of(x), literal(epsilon, ir.dtype_of(x))
    channels, extents = {"c": shape[axis]}, numbered(shape)
    scale = compute(
        "scale", channels, lambda c: load(gamma, [c]) / tirx.sqrt(load(variance, [c]) + floor)
    )
    shift = compute(
        "shift", channels, lambda c: load(beta, [c]) - load(mean, [c]) * load(scale.buffer, [c])
    )
    name = "batch_norm"
    scaled = compute(name, extents, lambda *at: load(x, at) * load(scale.buffer, [at[axis]]))
    shifted = compute(
        name, extents, lambda *at: load(scaled.buffer, at) + load(shift.buffer, [at[axis]])
    )
    return network.add(scale, shift, scaled, shifted)


def layer_norm(
    network: Network,
    x: Buffer,
    gamma: Buffer | None,
    beta: Buffer | None,
    axes: Sequence[int],
    epsilon: float,
) -> Buffer:
    """Subtracts the mean before squaring: the one-pass formula loses a small variance."""
    shape, dtype = ir.shape_of(x), ir.dtype_of(x)
    count = literal(math.prod(shape[axis] for axis in axes), dtype)
    extents = numbered(shape)
    rows = numbered([1 if axis in axes else extent for axis, extent in enumerate(shape)])

    def row_sum(element: Callable[[Sequence[Expr]], Expr]) -> Buffer:
        def term(*indices: Expr) -> Expr:
            summed = dict(zip(axes, indices[len(shape) :], strict=True))
            return element([summed.get(axis, indices[axis]) for axis in range(len(shape))])

        over = numbered([shape[axis] for axis in axes], "k")
        return network.add(reduce("sum", rows, over, term))

    def add(name: str, over: dict[str, int], element: Callable[[Sequence[Expr]], Expr]) -> Buffer:
        return network.add(compute(name, over, lambda *at: element(at)))

    def normalised(at: Sequence[Expr]) -> Expr:
        value, within = load(centred, at) / broadcast_load(spread, at), [at[axis] for axis in axes]
        value = value if gamma is None else value * broadcast_load(gamma, within)
        return value if beta is None else value + broadcast_load(beta, within)

    total = row_sum(lambda at: load(x, at))
    mean = add("mean", rows, lambda at: load(total, at) / count)
    centred = add("centred", extents, lambda at: load(x, at) - broadcast_load(mean, at))
    squares = row_sum(lambda at: load(centred, at) * load(centred, at))
    floor = literal(epsilon, dtype)
    spread = add("spread", rows, lambda at: tirx.sqrt(load(squares, at) / count + floor))
    return add("layer_norm", extents, normalised)


def softmax(network: Network, x: Buffer, axis: int, *, is_log: bool = False) -> Buffer:
    """The maximum starts from the least finite number, as a row of -inf gives NaN either way."""
    shape, dtype = ir.shape_of(x), ir.dtype_of(x)
    extents, rows = numbered(shape), numbered([*shape[:axis], *shape[axis + 1 :]])

    def of_row(stage: Stage, at: Sequence[Expr]) -> Expr:
        return load(stage.buffer, [*at[:axis], *at[axis + 1 :]])

    def along_rows(element: Callable[[Sequence[Expr]], Expr], reducer: Reducer = "sum") -> Stage:
        def term(*at: Expr) -> Expr:
            return element([*at[:axis], at[-1], *at[axis:-1]])

        return reduce("softmax", rows, {"k": shape[axis]}, term, reducer)

    def shifted(at: Sequence[Expr]) -> Expr:
        return load(x, at) - of_row(top, at)

    top = replace(along_rows(lambda at: load(x, at), "max"), init=tirx.min_value(dtype))
    if not is_log:
        powers = compute("softmax", extents, lambda *at: tirx.exp(shifted(at)))
        total = along_rows(lambda at: load(powers.buffer, at))
        shares = compute(
            "softmax", extents, lambda *at: load(powers.buffer, at) / of_row(total, at)
        )
        return network.add(top, powers, total, shares)
    # The maxima are counted apart, as the 1 of each would swallow the terms of a confident row.
    zero, one = literal(0, dtype), literal(1, dtype)
    ties = along_rows(lambda at: tirx.Select(zero <= shifted(at), one, zero))
    rest = along_rows(lambda at: tirx.Select(zero <= shifted(at), zero, tirx.exp(shifted(at))))
    logarithm = compute(
        "softmax", rows, lambda *at: tirx.log1p(load(ties.buffer, at) - one + load(rest.buffer, at))
    )
    result = compute("softmax", extents, lambda *at: shifted(at) - of_row(logarithm, at))
    return network.add(top, ties, rest, logarithm, result)
