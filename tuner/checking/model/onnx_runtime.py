"""Runs an ONNX file as it is written, in onnxruntime with no graph optimization."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import external_data_helper, numpy_helper

from tuner.checking.error_bounds import Array
from tuner.checking.model.runtimes import RunModel, RuntimeTensor

# The positions of the input's zero point, the weights and their zero point.
_INTEGER_PRODUCTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger"), (2, 1, 3)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", "QGemm"), (2, 3, 5)),
}


def open_model(path: Path, names: Sequence[str]) -> RunModel:
    model = onnx.load(path, format="protobuf", load_external_data=False)
    graph = model.graph
    makers = {name: node for node in graph.node for name in node.output}
    wanted = [name for name in dict.fromkeys(names) if name in makers]
    _cut(graph, wanted)
    steps = {name: int(_rounds(makers[name].op_type)) for name in wanted}
    _avoid_saturation(graph, path.parent)
    for body in (graph, *model.functions):
        _sort_top_k(body)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.enable_cpu_mem_arena = False
    options.add_session_config_entry(
        "session.model_external_initializers_file_folder_path", _weights_folder(graph, path)
    )
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    read = {each.name for each in session.get_inputs()}

    def run(inputs: Mapping[str, Array]) -> dict[str, RuntimeTensor]:
        results = session.run(wanted, {name: x for name, x in inputs.items() if name in read})
        return {
            name: RuntimeTensor(values, steps[name] * (values.dtype.kind in "iu"))
            for name, values in zip(wanted, results, strict=True)
            if isinstance(values, np.ndarray)
        }

    return run


def _rounds(operator: str) -> bool:
    """Whether it ends in a quantization, which ONNX lets a kernel compute in any precision."""
    return operator.startswith("QLinear") or operator.endswith(("QGemm", "QuantizeLinear"))


def _cut(graph: Any, outputs: Sequence[str]) -> None:
    """Makes these the graph's outputs, and drops the nodes and inputs that they do not need."""
    needed = set(outputs)
    for position in reversed(range(len(graph.node))):
        if needed.isdisjoint(filter(None, graph.node[position].output)):
            del graph.node[position]
        else:
            needed.update(_names_read(graph.node[position]))
    for position in reversed(range(len(graph.input))):
        if graph.input[position].name not in needed:
            del graph.input[position]
    # Stored shapes are often those of the example that the model was exported with.
    del graph.output[:], graph.value_info[:]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, outputs))


def _names_read(node: Any) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for body in (attribute.g, *attribute.graphs):
            yield from (name for inner in body.node for name in _names_read(inner))
            yield from (output.name for output in body.output)


def _sort_top_k(graph: Any) -> None:
    """An unsorted TopK may give any order, so the runtime is asked for the sorted one, as ours."""
    for node in graph.node:
        for attribute in node.attribute:
            if (node.op_type, attribute.name) == ("TopK", "sorted"):
                attribute.CopyFrom(onnx.helper.make_attribute("sorted", 1))
            _sort_top_k(attribute.g)


def _weights_folder(graph: Any, path: Path) -> str:
    """onnxruntime follows no link out of the model's folder, and a hub's cache is all links."""
    entries = [e for t in graph.initializer for e in t.external_data if e.key == "location"]
    files = [(path.parent / entry.value).resolve() for entry in entries]
    if len({file.parent for file in files}) != 1:
        return str(path.parent)
    for entry, file in zip(entries, files, strict=True):
        entry.value = file.name
    return str(files[0].parent)


def _avoid_saturation(graph: Any, folder: Path) -> None:
    """Without VNNI, onnxruntime's products of uint8 and int8 saturate. Those of two uint8 do not.

    So int8 weights and their zero point are moved up by 128, which leaves their meaning as it is.
    """
    constants = {tensor.name: tensor for tensor in graph.initializer}

    def is_signed(name: str) -> bool:
        return name in constants and constants[name].data_type == onnx.TensorProto.INT8

    def unsigned(name: str) -> str:
        if (moved := f"{name} + 128") not in constants:
            is_outside = external_data_helper.uses_external_data(constants[name])
            values = numpy_helper.to_array(constants[name], str(folder) * is_outside)
            constants[moved] = numpy_helper.from_array(np.asarray(values.view("u1") ^ 128), moved)
            graph.initializer.append(constants[moved])
        return moved

    for node in graph.node:
        if (positions := _INTEGER_PRODUCTS.get(node.op_type)) and len(node.input) > positions[2]:
            input_zero, *weights = (node.input[i] for i in positions)
            if not is_signed(input_zero) and all(map(is_signed, weights)):
                node.input[positions[1]], node.input[positions[2]] = map(unsigned, weights)
