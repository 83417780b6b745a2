"""TVM's ONNX frontend, with a call by name in place of each integer layer."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from search_spaces import ir
from search_spaces.ir import Buffer
from search_spaces.workarounds import ExtraOnnxOperator, onnx_values
from tuner.graph.builder import GraphBuilder
from tuner.graph.errors import Malformed, Unsupported
from tuner.workloads.onnx.kernels import KERNELS
from tuner.workloads.onnx.layer import QuantizedLayer
from tuner.workloads.onnx.matching import LAYER_NODE
from tuner.workloads.relax.operators import static_shape
from tuner.workloads.relax.reader import Extern


class Importer(ExtraOnnxOperator, onnx_frontend.ONNXGraphImporter):
    """TVM's importer, with calls for the integer layers. `externs` has the meaning of each."""

    extra_operator = LAYER_NODE

    def __init__(self, shapes: Mapping[str, list[int]], layers: Sequence[QuantizedLayer]) -> None:
        super().__init__(shapes, dtype_dict={})
        self.externs: dict[str, Extern] = {}
        self._layers = layers

    def origins(self, graph: Any, function: Any) -> dict[Any, tuple[str, str]]:
        """For each variable of `function`, the node that it is a part of, and its tensor or ""."""
        bound = {b.var: b.value for block in function.body.blocks for b in block.bindings}
        variables = {value: var for var, value in bound.items()}
        found: dict[Any, tuple[str, str]] = {}
        for node in graph.node:
            for output in filter(None, node.output):
                if not isinstance(value := onnx_values(self).get(output), relax.Expr):
                    continue
                waiting = [(variables.get(value, value), output)]
                while waiting:
                    var, tensor = waiting.pop()
                    if var in bound and var not in found:
                        found[var] = node.name or node.output[0], tensor
                        waiting += [(read, "") for read in ir.variables_in(bound[var])]
        return found

    def convert_extra(self, inputs: Any, attrs: Any) -> Any:
        layer, name = self._layers[attrs["layer"]], f"{LAYER_NODE}{attrs['layer']}"
        self.externs[name] = functools.partial(_add_layer, layer)
        # The frontend needs the result's type now, and a builder of its own tells it.
        trial, operands = GraphBuilder(), [self.bb.normalize(operand) for operand in inputs]
        tensors = [_stand_in(trial, operand) for operand in operands]
        result = _add_layer(layer, trial, tensors)
        if (data := trial.data_of(result)) is not None:
            return relax.const(data)
        ty = relax.TensorType(ir.shape_of(result), ir.dtype_of(result))
        return self.bb.emit(relax.call_pure_packed(name, *operands, ty_args=ty))


def _stand_in(builder: GraphBuilder, operand: Any) -> Buffer:
    if isinstance(operand, tvm.ir.GenericConst):
        return builder.constant(operand.value.numpy())
    if (shape := static_shape(operand.ty)) is None:
        raise Unsupported("an integer layer after a shape that the model computes")
    return builder.input("x", shape, str(operand.ty.dtype.dtype))


def _add_layer(layer: QuantizedLayer, builder: GraphBuilder, tensors: Sequence[Buffer]) -> Buffer:
    try:
        for tensor, quantization in zip(tensors[:2], layer.inputs, strict=False):
            is_bytes = ir.dtype_of(tensor) in ("int8", "uint8")
            if quantization and not is_bytes and layer.name != "DequantizeLinear":
                raise Unsupported(f"on {ir.dtype_of(tensor)}")
        return KERNELS[layer.name](builder, layer, tensors)
    except Unsupported as form:
        raise Unsupported(f"{layer.name} (quantized, {form})") from None
    except Malformed as fault:
        raise Malformed(f"a quantized {layer.name} is not valid: {fault}") from None
