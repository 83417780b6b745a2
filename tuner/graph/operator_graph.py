"""A model as its reader leaves it: operators in order, before any choice about speed or layout.

A value is a TVM buffer, so that a formula can load from it. It is only a name: `types` has its
shape, with the bounds of any range, and nothing says yet how it lies in memory.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from search_spaces.ir import Buffer
from search_spaces.sizes import SizeRange, ranges_in
from tuner.graph.integer.scales import Array
from tuner.graph.operators.base import Lowering, Operator
from tuner.graph.shapes import ValueType


@dataclass(frozen=True, eq=False)
class OperatorNode:
    """One use of an operator. `origin` names the model's node that it is, or is a part of."""

    operator: Operator
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    origin: str = ""

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> list[Buffer]:
        results = self.operator.lower(lowering, operands)
        return results if isinstance(results, list) else [results]

    def evaluate(self, arrays: Sequence[Array]) -> dict[Buffer, Array]:
        """The results for these operands. There are none if the node calls foreign code."""
        lowering = Lowering()
        tensors = self.lower(lowering, [lowering.network.constant(array) for array in arrays])
        found = zip(self.results, map(lowering.network.data_of, tensors), strict=True)
        return {result: data for result, data in found if data is not None}


@dataclass(frozen=True, eq=False)
class OperatorGraph:
    """A model as nodes that can run in order. A value is an input, a constant or a node's result.

    `parameters` are the constants that never become literals, so that their values are no part of
    any task. `names` has the model's own name for each value that has one. The format lets the
    result of each quantized operator be off by `steps`.
    """

    inputs: tuple[Buffer, ...]
    outputs: tuple[tuple[str, Buffer], ...]
    nodes: tuple[OperatorNode, ...]
    types: Mapping[Buffer, ValueType]
    constants: Mapping[Buffer, Array]
    parameters: frozenset[Buffer]
    names: Mapping[Buffer, str]
    steps: int = 0

    @property
    def ranges(self) -> list[SizeRange]:
        return ranges_in(extent for value in self.inputs for extent in self.types[value].shape)

    def producers(self) -> dict[Buffer, OperatorNode]:
        return {result: node for node in self.nodes for result in node.results}
