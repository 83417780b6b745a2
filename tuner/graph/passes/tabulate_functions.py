"""Replaces a chain of operators from bytes through floats to bytes by a table of 256 entries.

A quantized GELU is such a chain, of eight operators. The table is computed by those very operators.
"""

import math
from dataclasses import replace

from search_spaces.ir import Buffer
from tuner.graph.integer.scales import Array, Scale, every_value
from tuner.graph.operator_graph import OperatorGraph, OperatorNode
from tuner.graph.operators import quantization
from tuner.graph.operators.general import Clip, Elementwise
from tuner.graph.passes.context import PassContext

_BYTES = ("int8", "uint8")
_ELEMENTWISE = (
    *(Clip, Elementwise, quantization.Quantize, quantization.QuantizedAdd),
    *(quantization.QuantizedClip, quantization.QuantizedMultiply, quantization.TableLookup),
)


def tabulate_functions(graph: OperatorGraph, context: PassContext) -> OperatorGraph:
    """A chain that only converts is left alone, since arithmetic is faster than a lookup."""
    # For each value that is a function of one tensor of bytes: that tensor, and the nodes since.
    chains: dict[Buffer, tuple[Buffer, tuple[OperatorNode, ...]]] = {}
    tables: dict[Buffer, Array] = {}
    nodes = []
    for node in graph.nodes:
        nodes.append(node)
        varying = [
            x for x in node.operands if x not in graph.constants or graph.constants[x].size != 1
        ]
        roots = {chains[x][0] if x in chains else x for x in varying}
        if len(roots) != 1 or not _is_elementwise(node):
            continue
        root, result = roots.pop(), node.results[0]
        if (
            graph.types[root].dtype not in _BYTES
            or graph.types[root].shape != graph.types[result].shape
        ):
            continue
        chain = (*dict.fromkeys(n for x in varying if x in chains for n in chains[x][1]), node)
        chains[result] = root, chain
        if graph.types[result].dtype in _BYTES and any(_computes_floats(graph, n) for n in chain):
            tables[root] = every_value(graph.types[root].dtype).astype(graph.types[root].dtype)
            table = _evaluated(graph, chain, tables)
            nodes[-1] = replace(node, operator=quantization.TableLookup(table), operands=(root,))
    return replace(graph, nodes=tuple(nodes))


def _is_elementwise(node: OperatorNode) -> bool:
    """Whether it treats every element alike."""
    operator = node.operator
    if isinstance(operator, quantization.Dequantize):
        return operator.scales.size == 1
    if isinstance(operator, quantization.Requantize):
        factors = operator.scale.multiplier if isinstance(operator.scale, Scale) else operator.scale
        return math.prod(factors.shape) == 1
    return isinstance(operator, _ELEMENTWISE)


def _computes_floats(graph: OperatorGraph, node: OperatorNode) -> bool:
    return isinstance(node.operator, Elementwise) and "float" in graph.types[node.results[0]].dtype


def _evaluated(
    graph: OperatorGraph, chain: tuple[OperatorNode, ...], tables: dict[Buffer, Array]
) -> Array:
    for node in chain:
        if node.results[0] not in tables:
            operands = [
                tables[x] if x in tables else graph.constants[x].ravel() for x in node.operands
            ]
            tables[node.results[0]] = node.evaluate(operands)[node.results[0]].ravel()
    return tables[chain[-1].results[0]]
