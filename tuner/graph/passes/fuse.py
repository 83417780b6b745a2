"""Gathers a model's stages into groups, each of which becomes one task with one result.

A group is one of
- padding, a convolution, product or pooling, and the elementwise stages after it;
- reductions along rows and the stages between them, as in a softmax or a layer norm;
- stages without any reduction, merged into one.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tvm import tirx

from search_spaces import ir
from search_spaces.analysis import is_contraction
from search_spaces.ir import Buffer, Expr
from search_spaces.stages import Stage, map_loads
from tuner.graph import inlining, patterns
from tuner.graph.formulas import broadcast_load, compute, load
from tuner.graph.stage_graph import Node, OpaqueCall, StageGraph

LONGEST_GROUP = 32

Group = list[Stage]


def fuse(flow: StageGraph) -> list[Group | OpaqueCall]:
    """The groups and the calls, in an order in which they can run."""
    readers = flow.readers()
    positions = {node: position for position, node in enumerate(flow.nodes)}
    free = {node for node in flow.nodes if isinstance(node, Stage)}
    found: dict[Node, Group] = {}
    # Rows go first, or the product before a softmax could take a part of it.
    kinds: list[Callable[[Stage], bool]] = [
        patterns.is_row_reduction,
        lambda stage: stage.reducer is not None,
        lambda stage: True,
    ]
    for is_next_kind in kinds:
        for node in flow.nodes:
            if isinstance(node, Stage) and node in free and is_next_kind(node):
                group = _grow(flow, node, free, readers, positions)
                free.difference_update(group)
                found[group[-1]] = group
    units: list[Group | OpaqueCall] = []
    for node in flow.nodes:
        if isinstance(node, OpaqueCall):
            units.append(node)
        elif node in found:
            units.append(inlining.collapsed(_in_one_shape(flow, found[node])))
    return _with_producers_taken_in(flow, units)


def _grow(
    flow: StageGraph,
    first: Stage,
    free: set[Stage],
    readers: Mapping[Buffer, list[Node | None]],
    positions: Mapping[Node, int],
) -> Group:
    """The longest run of followers of which only the last is read from outside.

    Nothing outside can then both depend on the group and feed it, so the groups have no cycle.
    """
    fits = _fits_rows if patterns.is_row_reduction(first) else _fits_epilogue
    members, closed, waiting = [first], 1, set(readers[first.buffer])
    sizes = {first.buffer: inlining.expression_size(first, {})}
    while waiting and len(members) < LONGEST_GROUP:
        stage = min(waiting, key=lambda node: math.inf if node is None else positions[node])
        if not isinstance(stage, Stage) or stage not in free or not fits(flow, stage, members):
            break
        known = {s: sizes[flow.storage(s)] for s in stage.sources if flow.storage(s) in sizes}
        sizes[stage.buffer] = inlining.expression_size(stage, known)
        if sizes[stage.buffer].is_excessive:
            break
        members.append(stage)
        waiting.remove(stage)
        if not waiting:
            closed = len(members)
        waiting.update(readers[stage.buffer])
    return members[:closed]


def _fits_rows(flow: StageGraph, stage: Stage, members: Group) -> bool:
    first, owned = members[0], {member.buffer for member in members}
    rows = patterns.elements(first.buffer)
    if patterns.points(stage) not in (rows, patterns.points(first)):
        return False
    if stage.reducer:
        return (
            patterns.is_row_reduction(stage)
            and patterns.elements(stage.buffer) == rows
            and all(s in owned for s in stage.sources if flow.storage(s) in owned)
        )
    return patterns.reads_plainly(stage) and all(
        element.source in owned and patterns.is_aligned(element, stage)
        for element in stage.loads
        if flow.storage(element.source) in owned
    )


def _fits_epilogue(flow: StageGraph, stage: Stage, members: Group) -> bool:
    owned, shape = {member.buffer for member in members}, ir.shape_of(members[0].buffer)
    if stage.reducer or patterns.points(stage) != math.prod(shape):
        return False
    is_reshaped = ir.shape_of(stage.buffer) != shape
    for element in stage.loads:
        if flow.storage(element.source) in owned:
            fits = patterns.is_one_to_one(element, stage)
        elif is_reshaped:
            fits = _operand_shape(element, stage, shape) is not None
        else:
            fits = patterns.axes_of(element, stage) is not None
        if not fits:
            return False
    return not (is_reshaped and _uses_own_indices(stage))


def _uses_own_indices(stage: Stage) -> bool:
    blanked = map_loads(stage.value, lambda element: tirx.Var("element", element.ty))
    return bool(ir.variables_in(blanked).intersection(axis.var for axis in stage.axes))


def _operand_shape(element: Expr, stage: Stage, shape: Sequence[int]) -> list[int] | None:
    """The shape under which an operand of `stage` broadcasts the same way against `shape`."""
    if not patterns.is_aligned(element, stage):
        return None
    read = set(patterns.axes_of(element, stage) or [])
    result = [1] * len(shape)
    for old, new in patterns.matching_runs(ir.shape_of(stage.buffer), shape):
        if read.issuperset(old):
            result[new[0] : new[-1] + 1] = shape[new[0] : new[-1] + 1]
        elif not read.isdisjoint(old):
            return None
    return result


def _in_one_shape(flow: StageGraph, group: Group) -> Group:
    """Moves the reshapes between a first stage and its epilogue to after the epilogue."""
    if patterns.is_row_reduction(group[0]):
        return group
    stages = group[:1]
    for stage in group[1:]:
        stages.append(_rewritten(flow, stage, stages))
        flow.views[stage.buffer] = stages[-1].buffer
    return stages


def _rewritten(flow: StageGraph, stage: Stage, earlier: Group) -> Stage:
    owned, shape = {member.buffer for member in earlier}, ir.shape_of(earlier[0].buffer)
    is_reshaped = ir.shape_of(stage.buffer) != shape

    def formula(*at: Expr) -> Expr:
        def moved(element: Expr) -> Expr:
            if (storage := flow.storage(element.source)) in owned:
                return load(storage, at)
            if not is_reshaped:
                return element
            operand = flow.view(element.source, _operand_shape(element, stage, shape) or ())
            return broadcast_load(operand, at)

        value = map_loads(stage.value, moved)
        if isinstance(value, tirx.Add | tirx.Mul) and not owned & ir.variables_in(value.a):
            value = type(value)(value.b, value.a)  # so that `bias + x` and `x + bias` are one task
        same_axes = {} if is_reshaped else {a.var: i for a, i in zip(stage.axes, at, strict=True)}
        return ir.substitute(value, same_axes)

    extents = {axis.name: axis.extent for axis in earlier[0].spatial_axes}
    return compute(stage.name, extents, formula)


def _with_producers_taken_in(
    flow: StageGraph, units: list[Group | OpaqueCall]
) -> list[Group | OpaqueCall]:
    """Moves a lone stage into the one group that reads it, where that costs nothing."""
    read_by: dict[Buffer, set[int | None]] = defaultdict(set)
    for _, buffer in flow.outputs:
        read_by[flow.storage(buffer)].add(None)
    kept: dict[int, Group | OpaqueCall] = {}
    for position, unit in reversed(list(enumerate(units))):
        nodes: Sequence[Node] = [unit] if isinstance(unit, OpaqueCall) else unit
        home = position
        if isinstance(unit, list) and len(unit) == 1 and len(read_by[unit[0].buffer]) == 1:
            (reader,) = read_by[unit[0].buffer]
            if reader is not None and (merged := _merged(flow, unit[0], kept[reader])):
                home, unit = reader, merged
        kept[home] = unit
        for source in (source for node in nodes for source in node.sources):
            read_by[flow.storage(source)].add(home)
    return [kept[position] for position in sorted(kept)]


def _merged(flow: StageGraph, producer: Stage, group: Group | OpaqueCall) -> Group | None:
    if isinstance(group, OpaqueCall) or producer.reducer:
        return None
    reads = [
        (stage, source)
        for stage in group
        for source in stage.sources
        if flow.storage(source).same_as(producer.buffer)
    ]
    if len(reads) != 1:
        return None
    reader, source = reads[0]
    if not source.same_as(producer.buffer):
        # A view that an earlier rewrite left may have the shape of its storage.
        if ir.shape_of(source) != ir.shape_of(producer.buffer):
            return None
        producer = replace(producer, buffer=source)
    if reader.reducer and not patterns.is_row_reduction(reader):
        return [producer, *group] if patterns.only_moves_data(producer) else None
    is_alone = not any(stage.reducer for stage in group)
    is_one_move = patterns.only_moves_data(producer) and patterns.is_transposition(reader)
    if is_alone or is_one_move or (reader.reducer and patterns.reads_plainly(producer)):
        merged = inlining.inlined_if_free(producer, reader)
        if merged and is_contraction(merged) == is_contraction(reader):
            return [merged if stage is reader else stage for stage in group]
    return None
