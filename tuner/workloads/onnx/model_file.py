"""Loads an ONNX file: it is checked, cut at the wanted outputs, and given its external weights."""

import difflib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import external_data_helper, numpy_helper

from tuner.errors import InputError
from tuner.graph.integer.scales import Array
from tuner.graph.memory import require_bytes
from tuner.workloads.formats import WorkloadFile
from tuner.workloads.refusals import check_not_mislabelled
from tuner.workloads.specs import suggestion


def load_model(file: WorkloadFile) -> Any:
    try:
        model = onnx.load(file.path, format="protobuf", load_external_data=False)
    except Exception as error:
        check_not_mislabelled(file.path, "an ONNX model")
        raise damaged(file, "it cannot be parsed") from error
    return prepared(model, file)


def prepared(model: Any, file: WorkloadFile) -> Any:
    """The model with its own functions inlined, and only the nodes that its outputs need."""
    if not model.graph.output or not model.opset_import:
        raise damaged(file, "it is empty or cut short")
    if fault := _first_fault(model.graph):
        raise damaged(file, fault)
    if model.functions:
        try:
            model = onnx.inliner.inline_local_functions(model)
        except Exception as error:
            raise damaged(file, "its functions cannot be inlined") from error
    if file.outputs:
        _set_outputs(model.graph, file)
    _drop_unused(model.graph)
    for tensor in _tensors_in(model.graph):
        if external_data_helper.uses_external_data(tensor):
            _load_weights(tensor, file.path)
    return model


def damaged(file: WorkloadFile, reason: str) -> InputError:
    return InputError(
        f"{file.path} is not a valid ONNX model ({reason}); download or export it again"
    )


def names_read(node: Any) -> list[str]:
    """A node's inputs, and what its subgraphs read from outside."""
    names = [name for name in node.input if name]
    for graph in _subgraphs_of(node):
        own = _given_names(graph).union(*(inner.output for inner in graph.node))
        read = [name for inner in graph.node for name in names_read(inner)]
        read += [output.name for output in graph.output]
        names += [name for name in read if name not in own]
    return names


def constants_of(graph: Any) -> dict[str, Array]:
    dense = {tensor.name: array_in(tensor) for tensor in graph.initializer}
    return dense | {sparse.values.name: array_in(sparse) for sparse in graph.sparse_initializer}


def array_in(tensor: Any) -> Array:
    if not isinstance(tensor, onnx.SparseTensorProto):
        return numpy_helper.to_array(tensor)
    values, indices = map(numpy_helper.to_array, (tensor.values, tensor.indices))
    require_bytes("a sparse constant", math.prod(tensor.dims) * values.itemsize, "as a dense one")
    dense = np.zeros(tuple(tensor.dims), values.dtype)
    dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else tuple(indices.T)] = (
        values
    )
    return dense


def _given_names(graph: Any) -> set[str]:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    return {value.name for value in (*graph.input, *graph.initializer, *sparse)}


def _first_fault(graph: Any) -> str | None:
    known = _given_names(graph)
    for node in graph.node:
        # Protobuf gives bytes for a name that is not UTF-8.
        texts = (node.op_type, node.domain, *node.input, *node.output)
        if not all(isinstance(text, str) and text.isprintable() for text in texts):
            return "a name in it is garbled"
        if missing := [name for name in names_read(node) if name not in known]:
            return f"a {node.op_type} reads {missing[0]!r}, which nothing before it makes"
        known.update(node.output)
    missing = [output.name for output in graph.output if output.name not in known]
    return f"nothing makes the output {missing[0]!r}" if missing else None


def _set_outputs(graph: Any, file: WorkloadFile) -> None:
    made = [name for node in graph.node for name in node.output if name]
    for name in file.outputs:
        if name not in made:
            nodes = [node for node in graph.node if node.name == name and node.output]
            fix = suggestion(name, made if len(made) <= 12 else _nearest(name, made))
            fix = f"that is a node, whose result is {nodes[0].output[0]}" if nodes else fix
            raise InputError(f"no node of {file.path} makes a tensor called {name!r}; {fix}")
    del graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in file.outputs)


def _nearest(name: str, names: Sequence[str]) -> list[str]:
    return difflib.get_close_matches(name, names, 5, cutoff=0)


def _drop_unused(graph: Any) -> None:
    """In place, since a list that is built anew would copy the weights."""
    needed = {output.name for output in graph.output}
    for position in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[position].output):
            needed.update(names_read(graph.node[position]))
        else:
            del graph.node[position]
    unused = {tensor.name for tensor in graph.initializer} - needed
    for values in (graph.initializer, graph.input):
        for position in reversed(range(len(values))):
            if values[position].name in unused:
                del values[position]


def _subgraphs_of(node: Any) -> list[Any]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _tensors_in(graph: Any) -> Iterator[Any]:
    yield from graph.initializer
    for node in graph.node:
        yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
        for inner in _subgraphs_of(node):
            yield from _tensors_in(inner)


def _load_weights(tensor: Any, model: Path) -> None:
    """ONNX's own loader refuses a symbolic link, which is how Hugging Face's cache keeps files."""

    def refusal(cause: str) -> InputError:
        return InputError(
            f"{model} keeps its weights in other files, and {cause}; "
            "copy them, whole, into the model's folder"
        )

    entries = {entry.key: entry.value for entry in tensor.external_data}
    place = PurePath(entries.get("location", ""))
    if place.is_absolute() or ".." in place.parts:
        raise refusal(f"{place} lies outside its folder")
    if not (path := model.parent / place).is_file():
        raise refusal(f"{place} is missing")
    try:
        start, size = int(entries.get("offset", 0)), path.stat().st_size
        length = int(entries.get("length", size - start))
        if not 0 <= start <= start + length <= size:
            raise refusal(f"{place} is cut short")
        with path.open("rb") as stream:
            stream.seek(start)
            tensor.raw_data = stream.read(length)
    except (OSError, ValueError) as error:
        raise refusal(f"{place} cannot be read ({getattr(error, 'strerror', error)})") from None
    tensor.data_location = onnx.TensorProto.DEFAULT
    del tensor.external_data[:]
