"""The integer kernel of each quantized ONNX operator. Results are rounded once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph import basics
from tuner.graph.basics import Unsupported, require
from tuner.graph.integer import arithmetic, contractions, pooling
from tuner.graph.integer.arithmetic import Term
from tuner.graph.integer.rescale import Sums, rescale
from tuner.graph.integer.scales import Array, Scale, every_value
from tuner.graph.integer.softmax import softmax_to_scale
from tuner.graph.network import Network
from tuner.workloads.onnx.layer import Layer

Kernel = Callable[[Network, Layer, Sequence[Buffer]], Buffer]
# An operand of a sum gets this many bits below the point of the coarser one.
ADD_HEADROOM = 20


def _finished(network: Network, layer: Layer, sums: Sums, unit: Array | float, x: Buffer) -> Buffer:
    """`unit` is the real value of 1 in the sums."""
    if layer.result is None:
        return arithmetic.dequantize(network, sums, np.asarray(unit))
    return rescale(network, sums, Scale.near(unit / layer.result.scale), layer.output(x))


def _weights(network: Network, layer: Layer, w: Buffer, axis: int) -> tuple[Array, Array]:
    """Less their zero points, with the unit of each output channel's sums."""
    if (data := network.data_of(w)) is None:
        raise Unsupported("with weights computed from an input")
    scales, zero_points = layer.operand(1).spread(data.shape)
    if scales.size > 1 and (layer.operand(1).axis - axis) % data.ndim:
        raise Unsupported("with scales that are not those of its output channels")
    return contractions.centred(data, zero_points), layer.operand(0).scale * scales.ravel()


def _with_bias(
    network: Network, layer: Layer, sums: Sums, unit: Array, tensors: Sequence[Buffer]
) -> Sums:
    if len(tensors) < 3:
        return sums
    if (bias := network.data_of(tensors[2])) is None:
        raise Unsupported("with a bias computed from an input")
    if bias.size not in (1, ir.shape_of(sums.tensor)[-1]) or bias.size != max(
        (1, *bias.shape[-1:])
    ):
        raise Unsupported("with a bias that differs by row")
    beta, real = layer.attributes.get("beta", 1.0), bias.astype(np.float64)
    if (quantization := layer.inputs[2]) is not None:
        scales, zero_points = quantization.spread(bias.shape)
        real = (real - zero_points) * scales
    elif bias.dtype.kind == "i":
        return sums.plus(bias.ravel())
    steps = np.rint(real.ravel() * beta / unit)
    if not (np.abs(steps) <= 2**31 + 2**9).all():
        raise Unsupported("with a bias beyond int32")
    return sums.plus(np.clip(steps, -(2**31), 2**31 - 1))


def _as_nhwc(network: Network, layer: Layer, x: Buffer) -> Buffer:
    shape = ir.shape_of(x)
    if layer.attributes.get("channels_last"):
        raise Unsupported("with channels_last")
    image = x if len(shape) == 4 else network.reshape(x, (*shape[:2], 1, shape[2]))
    return network.transpose(image, (0, 2, 3, 1))


def _as_nchw(network: Network, image: Buffer, like: Buffer) -> Buffer:
    result = network.transpose(image, (0, 3, 1, 2))
    shape = ir.shape_of(result)
    return result if len(like.shape) == 4 else network.reshape(result, (*shape[:2], shape[3]))


def _conv(network: Network, layer: Layer, tensors: Sequence[Buffer]) -> Buffer:
    x, (weights, unit) = tensors[0], _weights(network, layer, tensors[1], 0)
    windows = layer.windows(ir.shape_of(x)[2:], weights.shape[2:])
    weights = weights.reshape(*weights.shape[:2], -1, weights.shape[-1])
    image, zero_point = _as_nhwc(network, layer, x), layer.operand(0).zero_point
    sums = contractions.conv2d(network, image, zero_point, weights, windows)
    sums = _with_bias(network, layer, sums, unit, tensors)
    return _as_nchw(network, _finished(network, layer, sums, unit, x), x)


def _product(network: Network, layer: Layer, tensors: Sequence[Buffer]) -> Buffer:
    a, b, zero_point = tensors[0], tensors[1], layer.operand(0).zero_point
    flips_a, flips_b = (layer.attributes.get(name, 0) for name in ("transA", "transB"))
    if min(len(a.shape), len(b.shape)) < 2:
        raise Unsupported("of a vector")
    a = basics.transpose(network, a, (1, 0)) if flips_a else a
    if network.data_of(b) is None:
        b = basics.transpose(network, b, (1, 0)) if flips_b else b
        sums = contractions.matmul(network, a, zero_point, b, layer.operand(1).zero_point)
        unit = np.asarray(layer.operand(0).scale * layer.operand(1).scale)
    else:
        weights, unit = _weights(network, layer, b, 0 if flips_b else -1)
        sums = contractions.dense(network, a, zero_point, weights.T if flips_b else weights)
    if (alpha := layer.attributes.get("alpha", 1.0)) <= 0:
        raise Unsupported("with an alpha that is not positive")
    sums = _with_bias(network, layer, sums, unit * alpha, tensors)
    return _finished(network, layer, sums, unit * alpha, a)


def _add_or_sub(network: Network, layer: Layer, tensors: Sequence[Buffer]) -> Buffer:
    unit = max(layer.operand(0).scale, layer.operand(1).scale) / 2**ADD_HEADROOM

    def term(position: int, sign: int) -> Term:
        operand = layer.operand(position)
        scales = Scale.near(2**ADD_HEADROOM), Scale.near(operand.scale / unit / 2**ADD_HEADROOM)
        return Term(tensors[position], operand.zero_point, scales, sign)

    right, scale = term(1, 1 if layer.name == "Add" else -1), Scale.near(unit / layer.target.scale)
    return arithmetic.add(network, term(0, 1), right, scale, layer.output(tensors[0]))


def _mul(network: Network, layer: Layer, tensors: Sequence[Buffer]) -> Buffer:
    a, b = layer.operand(0), layer.operand(1)
    product = arithmetic.multiply(network, tensors[0], a.zero_point, tensors[1], b.zero_point)
    return _finished(network, layer, product, a.scale * b.scale, tensors[0])


def _average_pool(network: Network, layer: Layer, tensors: Sequence[Buffer]) -> Buffer:
    x, operand = tensors[0], layer.operand(0)
    windows = layer.windows(ir.shape_of(x)[2:], layer.attributes.get("kernel_shape", ()))
    image, counts = _as_nhwc(network, layer, x), np.asarray(windows[0].taps * windows[1].taps)
    if not layer.attributes.get("count_include_pad"):
        counts = basics.window_counts(image, windows)
    sums = pooling.window_sums(network, image, operand.zero_point, windows)
    return _as_nchw(network, _finished(network, layer, sums, operand.scale / counts, x), x)


def _mean(network: Network, layer: Layer, tensors: Sequence[Buffer]) -> Buffer:
    x, rank, operand = tensors[0], len(tensors[0].shape), layer.operand(0)
    given = network.data_of(tensors[1]) if len(tensors) > 1 else layer.attributes.get("axes", ())
    if given is None or layer.attributes.get("noop_with_empty_axes"):
        raise Unsupported("without constant axes")
    axes = basics.axes_within(list(given) or list(range(rank)), rank)
    if layer.name == "GlobalAveragePool":
        axes = axes[1:-1] if layer.attributes.get("channels_last") else axes[2:]
    sums, count = pooling.axis_sums(network, x, operand.zero_point, axes)
    mean = _finished(network, layer, sums, operand.scale / count, x)
    dropped = [] if layer.attributes.get("keepdims", 1) else axes
    return network.reshape(mean, [n for i, n in enumerate(ir.shape_of(mean)) if i not in dropped])


def _softmax(network: Network, layer: Layer, tensors: Sequence[Buffer]) -> Buffer:
    x, shape, is_old = tensors[0], ir.shape_of(tensors[0]), layer.attributes["opset"] < 13
    (axis,) = basics.axes_within([layer.attributes.get("axis", 1 if is_old else -1)], len(shape))
    # Before opset 13, a row is everything from the axis on.
    rows = network.reshape(x, (*shape[:axis], math.prod(shape[axis:]))) if is_old else x
    order = list(range(len(rows.shape)))
    order[axis], order[-1] = order[-1], order[axis]
    steps = layer.operand(0).scale, layer.target.scale
    shares = softmax_to_scale(network, network.transpose(rows, order), *steps, layer.output(x))
    return network.reshape(network.transpose(shares, order), shape)


def _requantize(network: Network, layer: Layer, tensors: Sequence[Buffer]) -> Buffer:
    x, operand = tensors[0], layer.operand(0)
    return _finished(network, layer, Sums.of(x, operand.zero_point), operand.scale, x)


def _concat(network: Network, layer: Layer, tensors: Sequence[Buffer]) -> Buffer:
    parts = [
        _requantize(network, replace(layer, inputs=(layer.operand(position),)), [tensor])
        for position, tensor in enumerate(tensors)
    ]
    require("axis" in layer.attributes, "it has no axis")
    return basics.concat(network, parts, layer.attributes["axis"])


def _pad(network: Network, layer: Layer, tensors: Sequence[Buffer]) -> Buffer:
    x, operand = tensors[0], layer.operand(0)
    given = [network.data_of(tensor) for tensor in tensors[1:]]
    amounts = np.asarray(given[0] if given else layer.attributes.get("pads"))
    is_plain = layer.attributes.get("mode", b"constant") == b"constant" and len(given) < 3
    fills = [*given[1:], layer.attributes.get("value", 0)]
    if not is_plain or amounts.shape != (2 * len(x.shape),) or amounts.min() < 0 or fills[0] != 0:
        raise Unsupported("other than with zeros")
    padded = basics.pad(network, x, amounts.reshape(2, -1).T.tolist(), operand.zero_point)
    return _requantize(network, layer, [padded])


def _table(function: Callable[[Array, Callable[[str, float], float]], Array]) -> Kernel:
    def kernel(network: Network, layer: Layer, tensors: Sequence[Buffer]) -> Buffer:
        x, operand, output = tensors[0], layer.operand(0), layer.output(tensors[0])
        real = (every_value(ir.dtype_of(x)) - operand.zero_point) * operand.scale
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(function(real, layer.attributes.get) / layer.target.scale)
        return arithmetic.look_up(network, x, output(np.rint(steps)).astype(output.dtype))

    return kernel


def _quantize(network: Network, layer: Layer, tensors: Sequence[Buffer]) -> Buffer:
    if (dtype := ir.dtype_of(tensors[0])) != "float32":
        raise Unsupported(f"on {dtype}")
    output = layer.output(tensors[0])
    return arithmetic.quantize(network, tensors[0], layer.target.scale, output, to_even=True)


def _dequantize(network: Network, layer: Layer, tensors: Sequence[Buffer]) -> Buffer:
    scales, zero_points = layer.operand(0).spread(ir.shape_of(tensors[0]))
    return arithmetic.dequantize(network, Sums.of(tensors[0], zero_points), scales)


_erf = np.vectorize(math.erf)
KERNELS: dict[str, Kernel] = {
    "Add": _add_or_sub,
    "AveragePool": _average_pool,
    "Concat": _concat,
    "Conv": _conv,
    "DequantizeLinear": _dequantize,
    "Gemm": _product,
    "GlobalAveragePool": _mean,
    "Identity": _requantize,
    "MatMul": _product,
    "Mul": _mul,
    "Pad": _pad,
    "QuantizeLinear": _quantize,
    "ReduceMean": _mean,
    "Softmax": _softmax,
    "Sub": _add_or_sub,
    "Elu": _table(lambda x, get: np.where(x > 0, x, get("alpha", 1) * np.expm1(x))),
    "Erf": _table(lambda x, get: _erf(x)),
    "Exp": _table(lambda x, get: np.exp(x)),
    "HardSigmoid": _table(lambda x, get: np.clip(get("alpha", 0.2) * x + get("beta", 0.5), 0, 1)),
    "HardSwish": _table(lambda x, get: x * np.clip(x / 6 + 0.5, 0, 1)),
    "LeakyRelu": _table(lambda x, get: np.where(x > 0, x, get("alpha", 0.01) * x)),
    "Sigmoid": _table(lambda x, get: 1 / (1 + np.exp(-x))),
    "Sqrt": _table(lambda x, get: np.sqrt(x)),
    "Tanh": _table(lambda x, get: np.tanh(x)),
}
