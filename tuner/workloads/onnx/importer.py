"""TVM's ONNX frontend, with a call by name in place of each integer layer."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph.basics import Malformed, Unsupported
from tuner.graph.network import Network
from tuner.workloads.onnx.kernels import KERNELS
from tuner.workloads.onnx.layer import Layer
from tuner.workloads.onnx.matching import LAYER_NODE
from tuner.workloads.relax.operators import static_shape
from tuner.workloads.relax.reader import Extern


class Importer(onnx_frontend.ONNXGraphImporter):
    """`externs` gets the meaning of each call."""

    def __init__(self, shapes: Mapping[str, list[int]], layers: Sequence[Layer]) -> None:
        super().__init__(shapes, dtype_dict={})
        self.externs: dict[str, Extern] = {}
        self._layers = layers

    def _check_for_unsupported_ops(self, graph: Any) -> None:
        """They have been refused already, and the frontend does not know ours."""

    def _convert_operator(self, op_name: str, inputs: Any, attrs: Any, opset: int) -> Any:
        if op_name != LAYER_NODE:
            return super()._convert_operator(op_name, inputs, attrs, opset)
        layer, name = self._layers[attrs["layer"]], f"{LAYER_NODE}{attrs['layer']}"
        self.externs[name] = functools.partial(_add_layer, layer)
        # The frontend needs the result's type now, and a network of its own tells it.
        trial, operands = Network(), [self.bb.normalize(operand) for operand in inputs]
        tensors = [_stand_in(trial, operand) for operand in operands]
        result = _add_layer(layer, trial, tensors)
        if (data := trial.data_of(result)) is not None:
            return relax.const(data)
        ty = relax.TensorType(ir.shape_of(result), ir.dtype_of(result))
        return self.bb.emit(relax.call_pure_packed(name, *operands, ty_args=ty))


def _stand_in(network: Network, operand: Any) -> Buffer:
    if isinstance(operand, tvm.ir.GenericConst):
        return network.constant(operand.value.numpy())
    if (shape := static_shape(operand.ty)) is None:
        raise Unsupported("an integer layer after a shape that the model computes")
    return network.input("x", shape, str(operand.ty.dtype.dtype))


def _add_layer(layer: Layer, network: Network, tensors: Sequence[Buffer]) -> Buffer:
    try:
        for tensor, quantization in zip(tensors[:2], layer.inputs, strict=False):
            is_bytes = ir.dtype_of(tensor) in ("int8", "uint8")
            if quantization and not is_bytes and layer.name != "DequantizeLinear":
                raise Unsupported(f"on {ir.dtype_of(tensor)}")
        return KERNELS[layer.name](network, layer, tensors)
    except Unsupported as form:
        raise Unsupported(f"{layer.name} (quantized, {form})") from None
    except Malformed as fault:
        raise Malformed(f"a quantized {layer.name} is not valid: {fault}") from None
