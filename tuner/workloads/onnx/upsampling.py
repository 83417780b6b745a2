"""The integer forms of ConvTranspose and Resize, which share the float converters' geometry."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from search_spaces.ir import Buffer
from tuner.graph.errors import Unsupported
from tuner.graph.integer.scales import Scale
from tuner.graph.operators.products import ZeroPoints
from tuner.graph.operators.quantization import Requantize
from tuner.graph.operators.transposed import ConvTranspose
from tuner.workloads.onnx.converters import CONVERTERS
from tuner.workloads.onnx.converters.products import transposed_filters, transposed_windows
from tuner.workloads.onnx.converters.resize import FIXED_POINT, FIXED_POINT_UNIT
from tuner.workloads.onnx.converters.windows import channels_first, channels_last
from tuner.workloads.onnx.kernels import finished, with_bias
from tuner.workloads.onnx.layer import QuantizedLayer
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.table import check_attributes


def _conv_transpose(node: OnnxNode, layer: QuantizedLayer) -> Buffer:
    builder, attributes, weights = node.builder, _attributes(layer), node.array(1, "weights")
    check_attributes(transposed_windows, attributes)
    windows, groups = transposed_windows(node, **attributes), attributes.get("group", 1)
    scales, zeros = layer.operand(1).spread(weights.shape)
    if scales.size > 1 and layer.operand(1).axis % weights.ndim != 1:
        raise Unsupported("with scales that are not those of its output channels")
    unit, zeros = (np.tile(a.ravel(), groups if a.size > 1 else 1) for a in (scales, zeros))
    zero_points = ZeroPoints(
        layer.operand(0).zero_point, zeros.reshape(-1, *[1] * (weights.ndim - 1))
    )
    image, w = channels_last(builder, node.tensor()), transposed_filters(node, groups)
    sums, unit = (
        builder.add(ConvTranspose(windows, zero_points), image, w),
        unit * layer.operand(0).scale,
    )
    sums = with_bias(builder, layer, sums, unit, node.tensors())
    return channels_first(builder, finished(builder, layer, sums, unit, node.tensor()))


def _resize(node: OnnxNode, layer: QuantizedLayer) -> Buffer:
    """The weights of each result add up to the unit, so the zero point passes through whole."""
    attributes, convert, operand = _attributes(layer), CONVERTERS["", "Resize"], layer.operand(0)
    check_attributes(convert, attributes)
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or attributes.get("mode", "nearest") == "nearest" or any(layer.inputs[1:]):
        raise Unsupported("with a region, or with a scale for each channel")
    given = iter(node.inputs)
    inputs = [next(given) if name else None for name in layer.spelled.input]
    sums = convert(replace(node, op_type=FIXED_POINT, inputs=inputs), **attributes)
    scale = Scale.near(operand.scale / layer.target.scale / FIXED_POINT_UNIT)
    zero, bound = operand.zero_point * FIXED_POINT_UNIT, 2 * 255 * FIXED_POINT_UNIT
    return node.builder.add(Requantize(scale, layer.output(node.tensor()), zero, bound), sums)


def _attributes(layer: QuantizedLayer) -> dict[str, Any]:
    own = {name: value for name, value in layer.attributes.items() if name != "opset"}
    return {
        name: v.decode(errors="replace") if isinstance(v, bytes) else v for name, v in own.items()
    }


NODE_KERNELS: dict[str, Callable[[OnnxNode, QuantizedLayer], Buffer]] = {
    "ConvTranspose": _conv_transpose,
    "Resize": _resize,
}
