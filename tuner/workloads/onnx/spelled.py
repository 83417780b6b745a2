"""Runs a quantized layer that has no integer kernel as the file spells it, in float32."""

import math
from collections import ChainMap

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph.operators.general import Clip
from tuner.workloads.onnx.layer import Quantization, QuantizedLayer
from tuner.workloads.onnx.node import OnnxNode
from tuner.workloads.onnx.walk import Namespace


def as_spelled(node: OnnxNode, layer: QuantizedLayer) -> Buffer:
    """Dequantizes the layer's inputs, applies its float operator, and quantizes the result."""
    reals = [
        node.apply(
            "DequantizeLinear", node.value(i), *_scaling(each, node.dtype(i)), axis=each.axis
        )
        if each
        else node.value(i)
        for i, each in enumerate(layer.inputs)
    ]
    is_product = layer.name in ("Conv", "Gemm")
    if is_product and node.has(2) and not layer.inputs[2] and node.dtype(2) == "int32":
        # The bias of a QOperator is in the unit of its sums.
        unit = layer.operand(0).scales.ravel() * layer.operand(1).scales.ravel()
        reals[2] = node.apply("Mul", node.builder.cast(node.tensor(2), "float32"), unit.astype("f"))
    result = reals[0]
    if (spelled := layer.spelled) is not None:
        values = dict(zip(filter(None, spelled.input), reals, strict=True))
        node.reader.read(spelled, Namespace(ChainMap(values), {"": node.opset}))
        result = node.reader.tensor_of(values[spelled.output[0]])
    if layer.result is None:
        return result
    if layer.bounds != (-math.inf, math.inf):
        result = node.builder.add(Clip(*layer.bounds), result)
    scaling = _scaling(layer.result, layer.result.dtype or ir.dtype_of(node.tensor()))
    return node.apply("QuantizeLinear", result, *scaling, axis=layer.result.axis)


def _scaling(quantization: Quantization, dtype: str) -> list[np.ndarray]:
    scales = quantization.scales.astype(np.float32).ravel()
    return [scales, quantization.zero_points.astype(dtype).ravel()]
