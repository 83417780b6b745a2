"""Normalizations. Their statistics are taken in float32 at least, and after the mean is off."""

import math
from collections.abc import Sequence

from tvm import tirx

from search_spaces.ir import Buffer, Expr
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import load
from tuner.graph.operators.movement import Pad
from tuner.graph.operators.reductions import BatchNorm, LayerNorm, Mean
from tuner.graph.shapes import axes_within, broadcast
from tuner.workloads.onnx.converters.activations import like
from tuner.workloads.onnx.node import OnnxNode, computable_dtype
from tuner.workloads.onnx.table import converter


def layer_norm(
    node: OnnxNode, x: Buffer, axis: int, epsilon: float, gamma: Buffer, beta: Buffer | None
) -> Buffer:
    """Over the axes from `axis` on. Gamma and beta broadcast against `x`."""
    builder, shape = node.builder, node.builder.shape(x)
    axes, given = tuple(range(axis, len(shape))), [gamma] if beta is None else [gamma, beta]
    fits = broadcast(shape, *map(builder.shape, given)) == shape
    require(fits, f"its scale or bias does not suit the shape {shape}")
    if all(len(each.shape) <= len(axes) for each in given):
        return builder.add(LayerNorm(axes, epsilon, True, beta is not None), x, *given)
    scaled = node.apply("Mul", builder.add(LayerNorm(axes, epsilon, False, False), x), gamma)
    return scaled if beta is None else node.apply("Add", scaled, beta)


def rms_norm(node: OnnxNode, x: Buffer, axis: int, epsilon: float, gamma: Buffer) -> Buffer:
    axes = tuple(range(axis, len(x.shape)))
    squares = node.builder.add(Mean(axes), node.apply("Mul", x, x))
    spread = node.apply("Sqrt", node.apply("Add", squares, epsilon))
    return node.apply("Mul", node.apply("Div", x, spread), gamma)


def _moments(node: OnnxNode, x: Buffer, axes: Sequence[int]) -> tuple[Buffer, Buffer]:
    """The mean and the variance, with their axes kept."""
    mean = node.builder.add(Mean(tuple(axes)), x)
    centred = node.apply("Sub", x, mean)
    return mean, node.builder.add(Mean(tuple(axes)), node.apply("Mul", centred, centred))


def _like_input(node: OnnxNode, position: int) -> Buffer:
    """A parameter in the type in which the input is normalized."""
    return node.builder.cast(
        node.tensor(position), "float64" if node.dtype() == "float64" else "float32"
    )


def _per_channel(node: OnnxNode, x: Buffer) -> Buffer:
    """`x` times input 1 plus input 2, each of which has a number for each index of axis 1."""
    shape = (-1, *[1] * (len(x.shape) - 2))
    gamma, beta = (node.builder.reshape(_like_input(node, i), shape) for i in (1, 2))
    return node.apply("Add", node.apply("Mul", x, gamma), beta)


@converter("LayerNormalization")
def _layer_normalization(
    node: OnnxNode, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Buffer, ...]:
    x, axis, beta = node.wide(), node.axis(axis), _like_input(node, 2) if node.has(2) else None
    result = node.narrow(layer_norm(node, x, axis, epsilon, _like_input(node, 1), beta))
    if not any(node.outputs[1:]):
        return (result,)
    mean, variance = _moments(node, x, range(axis, len(x.shape)))
    inverse = node.apply("Reciprocal", node.apply("Sqrt", node.apply("Add", variance, epsilon)))
    return result, *(node.builder.cast(y, computable_dtype(stash_type)) for y in (mean, inverse))


@converter("RMSNormalization", "SimplifiedLayerNormalization")
def _rms_normalization(
    node: OnnxNode, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Buffer:
    result = rms_norm(node, node.wide(), node.axis(axis), epsilon, _like_input(node, 1))
    return node.narrow(result, node.dtype(1))


@converter("BatchNormalization")
def _batch_normalization(
    node: OnnxNode,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 1,
) -> tuple[Buffer, ...]:
    builder, x, rank = node.builder, node.wide(), len(node.shape())
    if not spatial:
        raise Unsupported("with statistics for each position")
    gamma, beta, *running = (_like_input(node, position) for position in range(1, 5))
    shapes = {node.shape(position) for position in range(1, 5)}
    require(shapes == {node.shape()[1:2]}, "its statistics do not suit its channels")
    if not training_mode:
        return (node.narrow(builder.add(BatchNorm(1, epsilon), x, gamma, beta, *running)),)
    found = [builder.reshape(y, [-1]) for y in _moments(node, x, [0, *range(2, rank)])]
    moved = [
        node.apply("Add", node.apply("Mul", old, momentum), node.apply("Mul", new, 1 - momentum))
        for old, new in zip(running, found, strict=True)
    ]
    result = builder.add(BatchNorm(1, epsilon), x, gamma, beta, *found)
    return node.narrow(result), *(builder.cast(y, node.dtype(3)) for y in moved)


@converter("InstanceNormalization")
def _instance_normalization(node: OnnxNode, *, epsilon: float = 1e-5) -> Buffer:
    require(len(node.shape()) > 2, "its input has no axis after its channels")
    norm = LayerNorm(tuple(range(2, len(node.shape()))), epsilon, False, False)
    return node.narrow(_per_channel(node, node.builder.add(norm, node.wide())))


@converter("GroupNormalization")
def _group_normalization(
    node: OnnxNode, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Buffer:
    """Before opset 21, the scale and the bias had a number for each group."""
    builder, (batch, channels, *image) = node.builder, node.shape()
    require(num_groups > 0 and channels % num_groups == 0, "its groups do not divide its channels")
    groups = builder.reshape(node.wide(), (batch, num_groups, channels // num_groups, *image))
    x = builder.add(LayerNorm(tuple(range(2, len(image) + 3)), epsilon, False, False), groups)

    def spread(position: int) -> Buffer:
        return builder.reshape(_like_input(node, position), (num_groups, -1, *[1] * len(image)))

    result = node.apply("Add", node.apply("Mul", x, spread(1)), spread(2))
    return builder.reshape(node.narrow(result), node.shape())


@converter("MeanVarianceNormalization")
def _mean_variance_normalization(
    node: OnnxNode, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Buffer:
    x, rank = node.wide(), len(node.shape())
    mean, variance = _moments(node, x, axes_within(axes or range(rank), rank))
    spread = node.apply("Add", node.apply("Sqrt", variance), epsilon)
    return node.narrow(node.apply("Div", node.apply("Sub", x, mean), spread))


@converter("LpNormalization")
def _lp_normalization(node: OnnxNode, *, axis: int = -1, p: int = 2) -> Buffer:
    def formula(x: Expr, norm: Expr) -> Expr:
        return tirx.Select(tirx.EQ(norm, like(0, x)), like(0, x), x / norm)

    require(p in (1, 2), f"its p is {p}")
    x = node.wide()
    return node.narrow(node.map("normalize", formula, x, node.apply(f"ReduceL{p}", x, [axis])))


@converter("LRN")
def _local_response_normalization(
    node: OnnxNode, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Buffer:
    builder, x, shape = node.builder, node.wide(), node.shape()
    require(size > 0 and len(shape) > 1, "it has no window over channels")
    amounts = [(0, 0), ((size - 1) // 2, math.ceil((size - 1) / 2)), *[(0, 0)] * (len(shape) - 2)]
    padded = builder.add(Pad(amounts, 0), node.apply("Mul", x, x))

    def term(n: Expr, c: Expr, *rest: Expr) -> Expr:
        return load(padded, [n, c + rest[-1], *rest[:-1]])

    def formula(value: Expr, total: Expr) -> Expr:
        base = total * like(alpha / size, value) + like(bias, value)
        return value * tirx.exp(tirx.log(base) * like(-beta, value))

    return node.narrow(node.map("lrn", formula, x, builder.reduce("lrn", shape, [size], term)))
