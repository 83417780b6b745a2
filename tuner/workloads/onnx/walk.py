"""Reads nodes into a builder: each through its converter, or else through its function body."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, helper

from search_spaces import ir
from search_spaces.ir import Buffer
from tuner.graph.builder import GraphBuilder
from tuner.graph.errors import Unsupported, require
from tuner.graph.integer.scales import Array
from tuner.workloads.onnx.model_file import array_in, constants_of
from tuner.workloads.onnx.node import DTYPES, ForeignInput, OnnxNode, Value, name_of
from tuner.workloads.onnx.table import Converter, check_attributes, standard


@dataclass(frozen=True)
class Namespace:
    """What a node can refer to: values, and inside a function, the attributes of its caller."""

    values: ChainMap[str, Value]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    is_repeated: bool = False


@dataclass(frozen=True, eq=False)
class Subgraph:
    """A graph that is an attribute of a node. Each call reads it once more."""

    reader: "NodeReader"
    graph: Any
    outer: Namespace

    def __call__(self, *inputs: Value, is_repeated: bool = False) -> list[Value]:
        names = [value.name for value in self.graph.input]
        require(len(names) == len(inputs), f"its body takes {len(names)} inputs, not {len(inputs)}")
        values = constants_of(self.graph) | dict(zip(names, inputs, strict=True))
        space = replace(
            self.outer,
            values=self.outer.values.new_child(values),
            is_repeated=is_repeated or self.outer.is_repeated,
        )
        self.reader.read_body(self.graph.node, space)
        return [space.values[output.name] for output in self.graph.output]


class NodeReader:
    """The reader of one model's nodes. It raises Unsupported and Malformed, as converters do."""

    def __init__(
        self, builder: GraphBuilder, converters: Mapping[tuple[str, str], Converter]
    ) -> None:
        self.builder = builder
        self._converters = converters
        # By the id of each array, which is kept so that no other can take its id.
        self._constants: dict[int, tuple[Array, Buffer]] = {}

    def knows(self, node: Any, space: Namespace) -> bool:
        key = standard(node.domain), node.op_type
        return key in self._converters or _schema_with_body(node, space) is not None

    def read(self, node: Any, space: Namespace) -> None:
        """Adds the node's outputs to the namespace."""
        node = _with_attributes_bound(node, space.attributes)
        inputs = [space.values[name] if name else None for name in node.input]
        if not self.knows(node, space):
            raise Unsupported("")
        for value in inputs:
            if isinstance(value, ForeignInput):
                raise Unsupported(f"on {value.kind}")
        if convert := self._converters.get((standard(node.domain), node.op_type)):
            results = self._converted(convert, node, inputs, space)
        else:
            results = self._expanded(node, inputs, space)
        if any(node.output[len(results) :]):
            raise Unsupported(f"with more than {len(results)} of its outputs")
        space.values.update(zip(node.output, results, strict=False))

    def read_body(self, nodes: Sequence[Any], space: Namespace) -> None:
        for node in nodes:
            try:
                self.read(node, space)
            except Unsupported as form:
                raise Unsupported(f"whose body has {node.op_type} {form}".rstrip()) from None

    def apply(
        self, op_type: str, inputs: Sequence[Value], results: int, attributes: Mapping[str, Any]
    ) -> list[Value]:
        given = {f"in{i}": value for i, value in enumerate(inputs)}
        outputs = [f"out{i}" for i in range(results)]
        space = Namespace(ChainMap(given), {"": onnx.defs.onnx_opset_version()})
        self.read(helper.make_node(op_type, list(given), outputs, **attributes), space)
        return [space.values[name] for name in outputs]

    def tensor_of(self, value: Value) -> Buffer:
        if isinstance(value, list) or value is None:
            raise Unsupported("on a sequence" if value is not None else "on an empty optional")
        if not isinstance(value, np.ndarray):
            return value
        if (dtype := name_of(value.dtype)) not in DTYPES:
            raise Unsupported(f"on {dtype}")
        if id(value) not in self._constants:
            self._constants[id(value)] = value, self.builder.constant(value)
        return self._constants[id(value)][1]

    def array_of(self, value: Value) -> Array | None:
        if isinstance(value, np.ndarray):
            return value
        return self.builder.data_of(self.tensor_of(value))

    def _converted(
        self, convert: Converter, node: Any, inputs: list[Value], space: Namespace
    ) -> list[Value]:
        attributes = {each.name: self._attribute(each, space) for each in node.attribute}
        attributes.pop("consumed_inputs", None)  # a hint on memory, in the first opsets
        check_attributes(convert, attributes)
        opset = space.opsets.get(standard(node.domain), 1)
        use = OnnxNode(self, node.op_type, opset, inputs, list(node.output), space.is_repeated)
        results = convert(use, **attributes)
        return list(results) if isinstance(results, tuple) else [results]

    def _attribute(self, attribute: Any, space: Namespace) -> Any:
        value = helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return value.decode(errors="replace")
            case AttributeProto.STRINGS:
                return [text.decode(errors="replace") for text in value]
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return array_in(value)
            case AttributeProto.GRAPH:
                return Subgraph(self, value, space)
        return value

    def _expanded(self, node: Any, inputs: list[Value], space: Namespace) -> list[Value]:
        schema = _schema_with_body(node, space)
        if unknown := sorted({each.name for each in node.attribute} - schema.attributes.keys()):
            raise Unsupported(f"with the attribute {unknown[0]}")
        if schema.has_function:
            text = schema.get_function_with_opset_version(schema.function_opset_versions[0])
        else:
            text = schema.get_context_dependent_function_with_opset_version(
                schema.context_dependent_function_opset_versions[0],
                node.SerializeToString(),
                [self._type_of(value).SerializeToString() for value in inputs],
            )
        if not (function := onnx.FunctionProto.FromString(text)).node:
            raise Unsupported("in a form that ONNX gives no definition of")
        defaults = {name: each.default_value for name, each in schema.attributes.items()}
        attributes = {name: default for name, default in defaults.items() if default.type}
        attributes |= {each.name: each for each in node.attribute}
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        opsets = {standard(each.domain): each.version for each in function.opset_import}
        inner = Namespace(space.values.new_child(values), opsets, attributes, space.is_repeated)
        self.read_body(function.node, inner)
        return [inner.values.maps[0].get(name) for name in function.output]

    def _type_of(self, value: Value) -> Any:
        if value is None:
            return onnx.TypeProto()
        if isinstance(value, list):
            return helper.make_sequence_type_proto(self._type_of(value[0] if value else None))
        tensor = self.tensor_of(value)
        code = helper.np_dtype_to_tensor_dtype(np.dtype(ir.dtype_of(tensor)))
        shape = [n if isinstance(n, int) else None for n in self.builder.shape(tensor)]
        return helper.make_tensor_type_proto(code, shape)


def _schema_with_body(node: Any, space: Namespace) -> Any:
    domain = standard(node.domain)
    try:
        schema = onnx.defs.get_schema(node.op_type, space.opsets.get(domain, 1), domain)
    except onnx.defs.SchemaError:
        return None
    has_body = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    return schema if has_body else None


def _with_attributes_bound(node: Any, given: Mapping[str, Any]) -> Any:
    """A node of a function may take an attribute from the function's caller."""
    if not any(each.ref_attr_name for each in node.attribute):
        return node
    bound = helper.make_node(node.op_type, node.input, node.output, domain=node.domain)
    for each in node.attribute:
        if (source := given.get(each.ref_attr_name) if each.ref_attr_name else each) is not None:
            bound.attribute.append(source)
            bound.attribute[-1].name = each.name
    return bound
