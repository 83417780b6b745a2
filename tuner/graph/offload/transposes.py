"""Moves transpositions past the quantized operators between layers, until they cancel.

ONNX has channels first, so its reader transposes before and after every layer.
"""

from dataclasses import replace

import numpy as np

from search_spaces.ir import Buffer
from tuner.graph.editor import GraphEditor
from tuner.graph.integer.scales import Scale
from tuner.graph.operator_graph import OperatorGraph, OperatorNode
from tuner.graph.operators.base import Operator
from tuner.graph.operators.general import Clip
from tuner.graph.operators.movement import Pad, Transpose
from tuner.graph.operators.quantization import QuantizedAdd, QuantizedClip, Requantize, TableLookup
from tuner.graph.operators.reductions import Reduce


def sink_transposes(graph: OperatorGraph) -> OperatorGraph:
    editor = GraphEditor(graph)
    # For a value that is another one transposed: that one, and the order of its axes.
    views: dict[Buffer, tuple[Buffer, tuple[int, ...]]] = {}
    equals: dict[Buffer, Buffer] = {}
    for given in graph.nodes:
        node = replace(given, operands=tuple(equals.get(x, x) for x in given.operands))
        orders = {views[x][1] if x in views else () for x in node.operands}
        order = orders.pop() if len(orders) == 1 else ()
        if isinstance(node.operator, Transpose):
            source, axes = node.operands[0], node.operator.axes
            if order:
                source, axes = views[source][0], tuple(order[axis] for axis in axes)
        elif order and (operator := _before_transposing(node, order)):
            sources = [views[x][0] for x in node.operands]
            source, axes = editor.add(operator, *sources, origin=node.origin), order
        else:
            editor.nodes.append(node)
            continue
        (result,) = node.results
        editor.add(Transpose(axes), source, origin=node.origin, result=result)
        if list(axes) == sorted(axes):
            equals[result] = source
        else:
            views[result] = source, axes
    return editor.finish()


def _before_transposing(node: OperatorNode, order: tuple[int, ...]) -> Operator | None:
    """The operator that does the same to operands which have yet to be transposed."""
    match operator := node.operator:
        case QuantizedAdd() | QuantizedClip() | Clip() | TableLookup():
            return operator
        case Requantize(scale=scale):
            factors = scale.multiplier if isinstance(scale, Scale) else scale
            return operator if np.size(factors) == 1 else None
        case Pad(amounts=amounts):
            return replace(operator, amounts=[amounts[axis] for axis in np.argsort(order)])
        case Reduce(axes=axes, keeps_axes=True, zero_point=int()):
            return replace(operator, axes=tuple(order[axis] for axis in axes))
    return None
