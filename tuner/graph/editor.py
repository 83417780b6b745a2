"""What a pass writes to when it replaces some nodes of an operator graph by others."""

from collections import defaultdict
from dataclasses import replace

from search_spaces.ir import Buffer
from tuner.graph.formulas import new_buffer
from tuner.graph.integer.scales import Array
from tuner.graph.operator_graph import OperatorGraph, OperatorNode
from tuner.graph.operators.base import Operator
from tuner.graph.shapes import ValueType


class GraphEditor:
    """A copy of a graph that starts with no nodes, and gets old and new ones in order."""

    def __init__(self, graph: OperatorGraph) -> None:
        self._graph = graph
        self.nodes: list[OperatorNode] = []
        self.types, self.constants = dict(graph.types), dict(graph.constants)

    def value(self, kind: ValueType) -> Buffer:
        value = new_buffer("value", kind.shape, kind.dtype)
        self.types[value] = kind
        return value

    def constant(self, array: Array) -> Buffer:
        value = self.value(ValueType(array.shape, str(array.dtype)))
        self.constants[value] = array
        return value

    def add(
        self, operator: Operator, *operands: Buffer, origin: str, result: Buffer | None = None
    ) -> Buffer:
        """Adds a node with one result, which is a new value unless an old one is given."""
        if result is None:
            kind = operator.infer([self.types[x] for x in operands])
            result = self.value(kind[0] if isinstance(kind, list) else kind)
        self.nodes.append(OperatorNode(operator, operands, (result,), origin))
        return result

    def finish(self) -> OperatorGraph:
        """The graph without the nodes and constants that no output needs."""
        needed, kept = {value for _, value in self._graph.outputs}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.results):
                needed.update(node.operands)
                kept.append(node)
        constants = {value: data for value, data in self.constants.items() if value in needed}
        return replace(self._graph, nodes=tuple(kept[::-1]), types=self.types, constants=constants)


def readers_of(graph: OperatorGraph) -> dict[Buffer, list[OperatorNode | None]]:
    """Who reads each value, once for each operand that it is. None stands for the caller."""
    readers: dict[Buffer, list[OperatorNode | None]] = defaultdict(list)
    for node in graph.nodes:
        for operand in node.operands:
            readers[operand].append(node)
    for _, value in graph.outputs:
        readers[value].append(None)
    return readers
