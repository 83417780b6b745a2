"""Gives a quantized model's layers to an accelerator whose memories have rows.

Each layer that the chip can run with the format's exactness becomes a function of its own. Layers
that could hand their results on inside the chip share one, so that the search can choose.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from tvm import tirx

from search_spaces.accelerator.layers.support import links_between
from search_spaces.accelerator.rows import RowChip
from search_spaces.ir import Buffer
from tuner.graph.editor import GraphEditor
from tuner.graph.integer.scales import every_value
from tuner.graph.offload.functions import chain_function
from tuner.graph.offload.matching import LayerMatcher, MatchedLayer
from tuner.graph.offload.rounding import StaysOnHost
from tuner.graph.offload.sums import BYTES
from tuner.graph.offload.transposes import sink_transposes
from tuner.graph.operator_graph import OperatorGraph, OperatorNode
from tuner.graph.operators.general import Clip, Elementwise, OpaqueFunction
from tuner.graph.operators.movement import Reshape
from tuner.graph.operators.products import BiasAdd
from tuner.graph.passes.context import PassContext

#: A longer chain has more ways to link its layers than are worth estimating, and recurs less often.
LONGEST_CHAIN = 4


def offload_layers(graph: OperatorGraph, context: PassContext) -> OperatorGraph:
    if (chip := _chip_for_bytes(context)) is None:
        return graph
    graph, dtype = sink_transposes(graph), chip.product.dtypes["a"]
    matcher, writer = LayerMatcher(graph, chip), _ChipWriter(graph, dtype)
    for step in _chained(graph, chip, _match_layers(graph, matcher, dtype)[0]):
        if isinstance(step, list):
            writer.write_chain(step)
        elif _changes_nothing(matcher, step, dtype):
            writer.write_same(step)
        else:
            writer.editor.nodes.append(step)
    return writer.editor.finish()


def why_on_host(graph: OperatorGraph, context: PassContext) -> list[str]:
    """A line for each reason for which `offload_layers` leaves steps to the host."""
    if (chip := _chip_for_bytes(context)) is None:
        return []
    graph = sink_transposes(graph)
    return _match_layers(graph, LayerMatcher(graph, chip), chip.product.dtypes["a"])[1]


def _chip_for_bytes(context: PassContext) -> RowChip | None:
    description = context.target.accelerator if context.target else None
    if description is None or not description.has_rows:
        return None
    dtypes = RowChip(description).product.dtypes
    takes_bytes = dtypes["a"] in BYTES and (dtypes["b"], dtypes["out"]) == ("int8", "int32")
    return RowChip(description) if takes_bytes else None


def _changes_nothing(matcher: LayerMatcher, node: OperatorNode, dtype: str) -> bool:
    """Whether the node keeps the bytes as the chip holds them, as a change of their type does."""
    table = matcher.table_of(node)
    return table is not None and np.array_equal(table, every_value(dtype))


def _match_layers(
    graph: OperatorGraph, matcher: LayerMatcher, dtype: str
) -> tuple[list[OperatorNode | MatchedLayer], list[str]]:
    """The layers and the other nodes in order, and a line for each reason that keeps work off."""
    steps: list[OperatorNode | MatchedLayer] = []
    taken: set[OperatorNode] = set()
    reasons: dict[str, list[str]] = defaultdict(list)
    for node in graph.nodes:
        if node in taken:
            continue
        try:
            found = None if _changes_nothing(matcher, node, dtype) else matcher.match(node)
        except StaysOnHost as reason:
            found = None
            reasons[f"it stays on the host: {reason}"].append(node.origin)
        if found:
            taken.update(found.nodes)
            if found.note:
                reasons[found.note].append(node.origin)
        steps.append(found or node)
    notes = [
        f"node {first}{f' and {len(others)} more' if others else ''}: {reason}"
        for reason, (first, *others) in reasons.items()
    ]
    return steps, notes


def _chained(
    graph: OperatorGraph, chip: RowChip, steps: Sequence[OperatorNode | MatchedLayer]
) -> list[OperatorNode | list[MatchedLayer]]:
    """The steps that some output needs. A chain runs where its last layer did."""
    uses = Counter(value for _, value in graph.outputs)
    needed = []
    for step in reversed(steps):
        reads, writes = (
            (step.sources, [step.result])
            if isinstance(step, MatchedLayer)
            else (step.operands, step.results)
        )
        if any(uses[value] for value in writes):
            uses.update(reads)
            needed.append(step)
    chains: dict[Buffer, list[MatchedLayer]] = {}
    ordered: dict[object, OperatorNode | list[MatchedLayer]] = {}
    for step in reversed(needed):
        if isinstance(step, OperatorNode):
            ordered[step] = step
            continue
        before = chains.get(step.sources[0], [])
        if before and _may_follow(chip, before, step, uses):
            del ordered[before[-1]]
        else:
            before = []
        ordered[step] = chains[step.result] = [*before, step]
    return list(ordered.values())


def _may_follow(
    chip: RowChip, chain: Sequence[MatchedLayer], step: MatchedLayer, uses: Mapping[Buffer, int]
) -> bool:
    first, second = chain[-1].layer, step.layer
    is_alone = uses[chain[-1].result] == 1 and chain[-1].host_bounds is None
    is_same_image = first.result_shape == (
        second.batch,
        second.y.extent,
        second.x.extent,
        second.channels,
    )
    lies = chip.reads_in_place(first.filters) and chip.writes_in_place(first.filters, narrow=True)
    has_room = len(chain) < LONGEST_CHAIN or second.kind == "max_pool"
    return (
        is_alone
        and is_same_image
        and lies
        and has_room
        and len(links_between(chip, first, second)) > 1
    )


class _ChipWriter:
    """The writer of the nodes that call layers. `_held` has values as bytes of the chip's type."""

    def __init__(self, graph: OperatorGraph, dtype: str) -> None:
        self.editor, self._dtype = GraphEditor(graph), dtype
        self._held: dict[Buffer, Buffer] = {}

    def write_chain(self, chain: Sequence[MatchedLayer]) -> None:
        editor, first, last = self.editor, chain[0].layer, chain[-1]
        origin = chain[0].nodes[0].origin
        shape = first.batch, first.y.extent, first.x.extent, first.channels
        sources = [self._on_chip(source, origin) for source in chain[0].sources]
        operands = [editor.add(Reshape(shape), source, origin=origin) for source in sources]
        operands += [editor.constant(array) for each in chain for array in each.constants.values()]
        layers, constants = [each.layer for each in chain], [each.constants for each in chain]
        function = OpaqueFunction(chain_function(layers, constants, self._dtype))
        result = editor.add(function, *operands, origin=origin)
        if last.host_bias is not None:
            result = editor.add(BiasAdd(), result, editor.constant(last.host_bias), origin=origin)
        if last.host_bounds is not None:
            result = editor.add(Clip(*last.host_bounds), result, origin=origin)
        self._give_back(result, last.result, origin)

    def write_same(self, node: OperatorNode) -> None:
        (source,), (result,) = node.operands, node.results
        types = self.editor.types
        if source in self._held or types[source].dtype != types[result].dtype:
            self._give_back(self._on_chip(source, node.origin), result, node.origin)
        else:
            self.editor.nodes.append(node)

    def _on_chip(self, value: Buffer, origin: str) -> Buffer:
        if value not in self._held:
            self._held[value] = self._as(value, self._dtype, origin)
        return self._held[value]

    def _give_back(self, held: Buffer, value: Buffer, origin: str) -> None:
        """Defines the model's own value too, for whatever the host does with it."""
        kind = self.editor.types[value]
        self._held[value] = self.editor.add(Reshape(kind.shape), held, origin=origin)
        self.editor.add(
            Reshape(kind.shape), self._as(held, kind.dtype, origin), origin=origin, result=value
        )

    def _as(self, value: Buffer, dtype: str, origin: str) -> Buffer:
        own = self.editor.types[value].dtype
        if own == dtype:
            return value
        element = tirx.Var("element", own)
        moved = element.astype("int32") + (int(np.iinfo(dtype).min) - int(np.iinfo(own).min))
        return self.editor.add(
            Elementwise("offset", (element,), moved.astype(dtype)), value, origin=origin
        )
