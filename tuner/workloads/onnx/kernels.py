"""The operators that each quantized ONNX layer becomes. Results are rounded once."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph.builder import GraphBuilder
from tuner.graph.errors import Unsupported, require
from tuner.graph.integer.scales import Array, Scale, every_value
from tuner.graph.operators.movement import Concat, Pad
from tuner.graph.operators.products import BiasAdd, Conv, MatMul, ZeroPoints
from tuner.graph.operators.quantization import (
    Addend,
    Dequantize,
    Quantize,
    QuantizedAdd,
    QuantizedMultiply,
    Requantize,
    TableLookup,
)
from tuner.graph.operators.reductions import Pooling, QuantizedSoftmax, Reduce
from tuner.graph.shapes import axes_within, window_counts
from tuner.workloads.onnx.layer import QuantizedLayer

Kernel = Callable[[GraphBuilder, QuantizedLayer, Sequence[Buffer]], Buffer]
# An operand of a sum gets this many bits below the point of the coarser one.
ADD_HEADROOM = 20


def finished(
    builder: GraphBuilder,
    layer: QuantizedLayer,
    sums: Buffer,
    unit: Array | float,
    x: Buffer,
    zero_point: int = 0,
) -> Buffer:
    """`unit` is the real value of 1 in the sums."""
    if layer.result is None:
        return builder.add(Dequantize(np.asarray(unit), zero_point), sums)
    return builder.add(
        Requantize(Scale.near(unit / layer.result.scale), layer.output(x), zero_point), sums
    )


def _weights(
    builder: GraphBuilder, layer: QuantizedLayer, w: Buffer, axis: int
) -> tuple[Array, Array]:
    """Their zero points, and the unit of each output channel's sums."""
    if (data := builder.data_of(w)) is None:
        raise Unsupported("with weights computed from an input")
    scales, zero_points = layer.operand(1).spread(data.shape)
    if scales.size > 1 and (layer.operand(1).axis - axis) % data.ndim:
        raise Unsupported("with scales that are not those of its output channels")
    return zero_points, layer.operand(0).scale * scales.ravel()


def with_bias(
    builder: GraphBuilder,
    layer: QuantizedLayer,
    sums: Buffer,
    unit: Array,
    tensors: Sequence[Buffer],
) -> Buffer:
    if len(tensors) < 3:
        return sums
    if (bias := builder.data_of(tensors[2])) is None:
        raise Unsupported("with a bias computed from an input")
    if bias.size not in (1, ir.shape_of(sums)[-1]) or bias.size != max((1, *bias.shape[-1:])):
        raise Unsupported("with a bias that differs by row")
    beta, real = layer.attributes.get("beta", 1.0), bias.astype(np.float64)
    if (quantization := layer.inputs[2]) is not None:
        scales, zero_points = quantization.spread(bias.shape)
        real = (real - zero_points) * scales
    elif bias.dtype.kind == "i":
        return builder.add(BiasAdd(), sums, builder.constant(bias.ravel()))
    steps = np.rint(real.ravel() * beta / unit)
    if not (np.abs(steps) <= 2**31 + 2**9).all():
        raise Unsupported("with a bias beyond int32")
    whole = np.clip(steps, -(2**31), 2**31 - 1).astype(np.int32)
    return builder.add(BiasAdd(), sums, builder.constant(whole))


def _as_nhwc(builder: GraphBuilder, layer: QuantizedLayer, x: Buffer) -> Buffer:
    shape = ir.shape_of(x)
    if layer.attributes.get("channels_last"):
        raise Unsupported("with channels_last")
    image = x if len(shape) == 4 else builder.reshape(x, (*shape[:2], 1, shape[2]))
    return builder.transpose(image, (0, 2, 3, 1))


def _as_nchw(builder: GraphBuilder, image: Buffer, like: Buffer) -> Buffer:
    result = builder.transpose(image, (0, 3, 1, 2))
    shape = ir.shape_of(result)
    return result if len(like.shape) == 4 else builder.reshape(result, (*shape[:2], shape[3]))


def _conv(builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]) -> Buffer:
    x, shape = tensors[0], ir.shape_of(tensors[1])
    zeros, unit = _weights(builder, layer, tensors[1], 0)
    windows = tuple(layer.windows(ir.shape_of(x)[2:], shape[2:]))
    w = builder.reshape(tensors[1], (*shape[:2], -1, shape[-1]))
    zero_points = ZeroPoints(layer.operand(0).zero_point, zeros.reshape(-1, 1, 1, 1))
    sums = builder.add(Conv(windows, zero_points), _as_nhwc(builder, layer, x), w)
    sums = with_bias(builder, layer, sums, unit, tensors)
    return _as_nchw(builder, finished(builder, layer, sums, unit, x), x)


def _product(builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]) -> Buffer:
    a, b, zero_point = tensors[0], tensors[1], layer.operand(0).zero_point
    flips_a, flips_b = (layer.attributes.get(name, 0) for name in ("transA", "transB"))
    if min(len(a.shape), len(b.shape)) < 2:
        raise Unsupported("of a vector")
    a = builder.transpose(a, (1, 0)) if flips_a else a
    if builder.data_of(b) is None:
        zeros = np.asarray(layer.operand(1).zero_point)
        unit = np.asarray(layer.operand(0).scale * layer.operand(1).scale)
    else:
        zeros, unit = _weights(builder, layer, b, 0 if flips_b else -1)
    b = builder.transpose(b, (1, 0)) if flips_b else b
    sums = builder.add(MatMul(ZeroPoints(zero_point, zeros.ravel())), a, b)
    if (alpha := layer.attributes.get("alpha", 1.0)) <= 0:
        raise Unsupported("with an alpha that is not positive")
    sums = with_bias(builder, layer, sums, unit * alpha, tensors)
    return finished(builder, layer, sums, unit * alpha, a)


def _add_or_sub(builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]) -> Buffer:
    unit = max(layer.operand(0).scale, layer.operand(1).scale) / 2**ADD_HEADROOM

    def term(position: int, sign: int) -> Addend:
        operand = layer.operand(position)
        scales = Scale.near(2**ADD_HEADROOM), Scale.near(operand.scale / unit / 2**ADD_HEADROOM)
        return Addend(operand.zero_point, scales, sign)

    right, scale = term(1, 1 if layer.name == "Add" else -1), Scale.near(unit / layer.target.scale)
    return builder.add(
        QuantizedAdd(term(0, 1), right, scale, layer.output(tensors[0])), *tensors[:2]
    )


def _mul(builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]) -> Buffer:
    a, b = layer.operand(0), layer.operand(1)
    product = builder.add(QuantizedMultiply(a.zero_point, b.zero_point), *tensors[:2])
    return finished(builder, layer, product, a.scale * b.scale, tensors[0])


def _div(builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]) -> Buffer:
    x, operand, divisor = tensors[0], layer.operand(0), builder.data_of(tensors[1])
    if divisor is None or divisor.size != 1 or divisor.ndim > len(x.shape):
        raise Unsupported("by more than one constant")
    if (quantization := layer.inputs[1]) is not None:
        divisor = (divisor.astype(np.int64) - quantization.zero_point) * quantization.scale
    if not 0 < divisor.item() < math.inf:
        raise Unsupported("by a number that is not positive")
    return finished(builder, layer, x, operand.scale / divisor.item(), x, operand.zero_point)


def _average_pool(
    builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]
) -> Buffer:
    x, operand = tensors[0], layer.operand(0)
    windows = layer.windows(ir.shape_of(x)[2:], layer.attributes.get("kernel_shape", ()))
    image, counts = _as_nhwc(builder, layer, x), np.asarray(windows[0].taps * windows[1].taps)
    if not layer.attributes.get("count_include_pad"):
        counts = window_counts(ir.shape_of(image), windows)
    sums = builder.add(Pooling("sum", tuple(windows), operand.zero_point), image)
    return _as_nchw(builder, finished(builder, layer, sums, operand.scale / counts, x), x)


def _mean(builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]) -> Buffer:
    x, rank, operand = tensors[0], len(tensors[0].shape), layer.operand(0)
    given = builder.data_of(tensors[1]) if len(tensors) > 1 else layer.attributes.get("axes", ())
    if given is None or layer.attributes.get("noop_with_empty_axes"):
        raise Unsupported("without constant axes")
    axes = axes_within(list(given) or list(range(rank)), rank)
    if layer.name == "GlobalAveragePool":
        axes = axes[1:-1] if layer.attributes.get("channels_last") else axes[2:]
    sums = builder.add(Reduce("sum", tuple(axes), operand.zero_point), x)
    count = math.prod(ir.shape_of(x)) // math.prod(ir.shape_of(sums))
    mean = finished(builder, layer, sums, operand.scale / count, x)
    dropped = [] if layer.attributes.get("keepdims", 1) else axes
    return builder.reshape(mean, [n for i, n in enumerate(ir.shape_of(mean)) if i not in dropped])


def _softmax(builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]) -> Buffer:
    x, shape, is_old = tensors[0], ir.shape_of(tensors[0]), layer.attributes["opset"] < 13
    (axis,) = axes_within([layer.attributes.get("axis", 1 if is_old else -1)], len(shape))
    # Before opset 13, a row is everything from the axis on.
    rows = builder.reshape(x, (*shape[:axis], math.prod(shape[axis:]))) if is_old else x
    order = list(range(len(rows.shape)))
    order[axis], order[-1] = order[-1], order[axis]
    softmax = QuantizedSoftmax(layer.operand(0).scale, layer.output(x), layer.target.scale)
    shares = builder.add(softmax, builder.transpose(rows, order))
    return builder.reshape(builder.transpose(shares, order), shape)


def _requantize(builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]) -> Buffer:
    x, operand = tensors[0], layer.operand(0)
    return finished(builder, layer, x, operand.scale, x, operand.zero_point)


def _concat(builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]) -> Buffer:
    parts = [
        _requantize(builder, replace(layer, inputs=(layer.operand(position),)), [tensor])
        for position, tensor in enumerate(tensors)
    ]
    require("axis" in layer.attributes, "it has no axis")
    return builder.add(Concat(layer.attributes["axis"]), *parts)


def _pad(builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]) -> Buffer:
    x, operand = tensors[0], layer.operand(0)
    given = [builder.data_of(tensor) for tensor in tensors[1:]]
    amounts = np.asarray(given[0] if given else layer.attributes.get("pads"))
    is_plain = layer.attributes.get("mode", b"constant") == b"constant" and len(given) < 3
    fills = [*given[1:], layer.attributes.get("value", 0)]
    if not is_plain or amounts.shape != (2 * len(x.shape),) or amounts.min() < 0 or fills[0] != 0:
        raise Unsupported("other than with zeros")
    padded = builder.add(Pad(amounts.reshape(2, -1).T.tolist(), operand.zero_point), x)
    return _requantize(builder, layer, [padded])


def _table(function: Callable[[Array, Callable[[str, float], float]], Array]) -> Kernel:
    def kernel(builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]) -> Buffer:
        x, operand, output = tensors[0], layer.operand(0), layer.output(tensors[0])
        real = (every_value(ir.dtype_of(x)) - operand.zero_point) * operand.scale
        with np.errstate(all="ignore"):
            steps = np.nan_to_num(function(real, layer.attributes.get) / layer.target.scale)
        return builder.add(TableLookup(output(np.rint(steps)).astype(output.dtype)), x)

    return kernel


def _quantize(builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]) -> Buffer:
    if (dtype := ir.dtype_of(tensors[0])) != "float32":
        raise Unsupported(f"on {dtype}")
    output = layer.output(tensors[0])
    return builder.add(Quantize(layer.target.scale, output, to_even=True), tensors[0])


def _dequantize(builder: GraphBuilder, layer: QuantizedLayer, tensors: Sequence[Buffer]) -> Buffer:
    scales, zero_points = layer.operand(0).spread(ir.shape_of(tensors[0]))
    return builder.add(Dequantize(scales, zero_points), tensors[0])


_erf = np.vectorize(math.erf)
KERNELS: dict[str, Kernel] = {
    "Add": _add_or_sub,
    "AveragePool": _average_pool,
    "Concat": _concat,
    "Conv": _conv,
    "DequantizeLinear": _dequantize,
    "Div": _div,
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
