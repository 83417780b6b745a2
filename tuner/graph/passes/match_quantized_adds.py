"""Finds the quantized sums that a model spells out, as TOSA does.

Each 8-bit operand is requantized to int32, once or more, and their sum or difference is
requantized to 8 bits. As one operator, that can be computed with a single rounding.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.analysis import without_casts
from search_spaces.ir import Buffer
from tuner.graph.integer.arithmetic import Term
from tuner.graph.integer.rescale import INT32
from tuner.graph.integer.scales import Scale
from tuner.graph.operator_graph import OperatorGraph, OperatorNode
from tuner.graph.operators.general import Elementwise
from tuner.graph.operators.quantization import Addend, QuantizedAdd, Requantize
from tuner.graph.passes.context import PassContext

BYTES = ("int8", "uint8")


def match_quantized_adds(graph: OperatorGraph, context: PassContext) -> OperatorGraph:
    producers, nodes = graph.producers(), []
    terms: dict[Buffer, Term] = {}
    for node in graph.nodes:
        nodes.append(node)
        last = node.operator
        if not isinstance(last, Requantize) or not isinstance(scale := last.scale, Scale):
            continue
        if scale.multiplier.size > 1:
            continue
        (x,) = node.operands
        if last.output == INT32:
            if term := _term(x, last.zero_point, scale, terms):
                terms[node.results[0]] = term
        elif last.output.dtype in BYTES and not last.zero_point and x in producers:
            sides, sign = producers[x].operands, _sign_of(producers[x])
            if sign and all(side in terms for side in sides):
                a, b = (terms[side] for side in sides)
                addends = Addend(a.zero_point, a.scales), Addend(b.zero_point, b.scales, sign)
                operator = QuantizedAdd(*addends, scale, last.output)
                nodes[-1] = replace(node, operator=operator, operands=(a.tensor, b.tensor))
    return replace(graph, nodes=tuple(nodes))


def _term(x: Buffer, zero_point: int, scale: Scale, terms: Mapping[Buffer, Term]) -> Term | None:
    """None unless `x` comes from bytes, and two such results can be added without an overflow."""
    term = Term(x, zero_point) if ir.dtype_of(x) in BYTES else None if zero_point else terms.get(x)
    if term is None:
        return None
    term = replace(term, scales=(*term.scales, scale))
    return term if np.abs(term.values()).max() < 2**30 else None


def _sign_of(node: OperatorNode) -> int:
    """1 for the sum of two operands, -1 for their difference, and 0 for anything else."""
    if not isinstance(node.operator, Elementwise) or len(node.operands) != 2:
        return 0
    value, (a, b) = without_casts(node.operator.value), node.operator.elements
    casts = {ir.dtype_of(cast) for cast in ir.collect(node.operator.value, tirx.Cast)}
    if not isinstance(value, tirx.Add | tirx.Sub) or casts - {"int32", "uint32"}:
        return 0
    is_plain = without_casts(value.a).same_as(a) and without_casts(value.b).same_as(b)
    return (1 if isinstance(value, tirx.Add) else -1) if is_plain else 0
