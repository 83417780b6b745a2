"""Removes the copy that transposes the result of a product."""

from search_spaces import ir
from search_spaces.analysis import is_contraction
from search_spaces.stages import Stage
from tuner.graph import layout, patterns
from tuner.graph.stage_graph import Node, StageGraph


def transpose_results(flow: StageGraph) -> None:
    """A product that is only transposed, as attention's heads are, is written in that order."""
    readers = flow.readers()
    changes: dict[Node, list[Stage]] = {}
    for stage in flow.nodes:
        if not isinstance(stage, Stage) or not is_contraction(stage):
            continue
        copy, *others = readers[stage.buffer]
        if others or not isinstance(copy, Stage) or not patterns.is_transposition(copy):
            continue
        shape, read = ir.shape_of(stage.buffer), ir.shape_of(copy.value.source)
        long, goes_to = patterns.long_axes(shape), patterns.axes_of(copy.value, copy) or [0]
        is_same_shape = [shape[i] for i in long] == [read[i] for i in patterns.long_axes(read)]
        # Vectors run along the last axis, so moving that one is not free.
        if is_same_shape and long and goes_to[-1] == max(goes_to):
            long_order = [axis for _, axis in sorted(zip(goes_to, long, strict=True))]
            written = layout.reordered(stage, layout.order_with(shape, long_order))
            flow.views[copy.buffer] = written.buffer
            changes |= {stage: [written], copy: []}
    flow.nodes = [new for node in flow.nodes for new in changes.get(node, [node])]
