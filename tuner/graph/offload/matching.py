"""Finds the nodes that make up one layer, from its sums to the last clamp after them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from search_spaces.accelerator.layers.layer import Layer, LayerTiling, OutputStage, runs_of
from search_spaces.accelerator.layers.plan import LayerPlan
from search_spaces.accelerator.layers.support import why_not_run
from search_spaces.accelerator.rows import RowChip
from search_spaces.ir import Buffer
from tuner.graph.editor import readers_of
from tuner.graph.formulas import new_buffer
from tuner.graph.integer.arithmetic import Term
from tuner.graph.integer.scales import Array, OutputQuantization, Scale, every_value, round_away
from tuner.graph.offload.rounding import Rounding, StaysOnHost, StoreSettings, fit_store, fit_sum
from tuner.graph.offload.sums import BYTES, LayerSums, SumsReader, flat_layer
from tuner.graph.operator_graph import OperatorGraph, OperatorNode
from tuner.graph.operators.general import Clip
from tuner.graph.operators.movement import Reshape
from tuner.graph.operators.products import BiasAdd
from tuner.graph.operators.quantization import QuantizedAdd, QuantizedClip, Requantize
from tuner.graph.operators.reductions import Pooling


@dataclass(frozen=True, eq=False)
class MatchedLayer:
    """A layer for the chip, which makes `result` from `sources` and replaces `nodes`.

    The host still has to add `host_bias` to its sums, or to clamp its results to `host_bounds`.
    `note` says what stays on the host, and why.
    """

    layer: Layer
    sources: tuple[Buffer, ...]
    nodes: Sequence[OperatorNode]
    constants: dict[str, Array] = field(default_factory=dict)
    host_bias: Array | None = None
    host_bounds: tuple[int, int] | None = None
    note: str | None = None

    @property
    def result(self) -> Buffer:
        return self.nodes[-1].results[0]


class LayerMatcher:
    """The matcher of one graph's nodes with what one chip can do.

    On the chip every 8-bit tensor has the type of its inputs, so a tensor of the other type is held
    with 128 added or taken off, and so are its zero point and bounds.
    """

    def __init__(self, graph: OperatorGraph, chip: RowChip) -> None:
        self._graph, self._chip, self._readers = graph, chip, readers_of(graph)
        self._sums = SumsReader(graph, chip)
        self._dtype = chip.product.dtypes["a"]

    def match(self, node: OperatorNode) -> MatchedLayer | None:
        """The layer that starts at this node, if one does. Raises StaysOnHost."""
        operator, types = node.operator, [self._graph.types[x] for x in node.operands]
        if not types or types[0].dtype not in BYTES or not self._sums.is_fixed(node):
            return None
        if isinstance(operator, QuantizedAdd):
            found = self._add(node, operator)
        elif isinstance(operator, Pooling) and operator.kind == "max":
            found = self._maximum(node, operator)
        elif sums := self._sums.read(node):
            found = self._finished(node, sums)
        else:
            return None
        (run,) = runs_of([found.layer], [], self._dtype)
        reason = why_not_run(self._chip, found.layer)
        if reason := reason or LayerPlan(self._chip, run, LayerTiling(), 0).overflow():
            raise StaysOnHost(reason)
        return found

    def table_of(self, node: OperatorNode) -> Array | None:
        """What a node that maps bytes to bytes makes of each, with both in the chip's type."""
        operator, values = node.operator, [*node.operands[:1], *node.results[:1]]
        dtypes = [self._graph.types[value].dtype for value in values]
        if len(dtypes) != 2 or not set(dtypes) <= set(BYTES):
            return None
        table = every_value(dtypes[0])
        if isinstance(operator, Clip):
            table = np.clip(table, operator.low, operator.high)
        elif isinstance(operator, QuantizedClip):
            table = np.clip(table, operator.output.low, operator.output.high)
        elif isinstance(operator, Requantize):
            rounding = Rounding.of(operator.scale, operator.output)
            if rounding.factor.size > 1:
                return None
            table = operator.output(rounding.rounded(table - operator.zero_point))
        elif not isinstance(operator, Reshape):
            return None
        return np.asarray(table + self._sums.offset(dtypes[1]), np.int64)

    def _next(self, nodes: Sequence[OperatorNode]) -> OperatorNode | None:
        """The only reader of the last node's result."""
        readers = self._readers[nodes[-1].results[0]]
        return readers[0] if len(readers) == 1 else None

    def _on_chip(self, output: OutputQuantization) -> OutputQuantization:
        more = self._sums.offset(output.dtype)
        numbers = (each + more for each in (output.zero_point, output.low, output.high))
        return OutputQuantization(self._dtype, *numbers)

    def _with_clamps(
        self, nodes: list[OperatorNode], output: OutputQuantization
    ) -> OutputQuantization:
        """Adds the next nodes that only clamp or reshape, and returns the narrower output."""
        output, values = self._on_chip(output), every_value(self._dtype)
        while (node := self._next(nodes)) and (table := self.table_of(node)) is not None:
            if not np.array_equal(table, np.clip(values, table[0], table[-1])):
                break
            low, high = (
                int(np.clip(end, table[0], table[-1])) for end in (output.low, output.high)
            )
            output = replace(output, low=low, high=high)
            nodes.append(node)
        return output

    def _finished(self, first: OperatorNode, sums: LayerSums) -> MatchedLayer:
        """The sums with their bias and requantization, or if the chip cannot do that, without."""
        nodes, bias, filters = [first], sums.bias, sums.layer.filters
        while self._graph.types[nodes[-1].results[0]].dtype == "int32" and (
            node := self._next(nodes)
        ):
            is_along_channels = self._graph.types[nodes[-1].results[0]].shape[-1:] == (filters,)
            addend = self._graph.constants.get(node.operands[-1])
            if isinstance(node.operator, BiasAdd) and addend is not None and is_along_channels:
                bias = bias + addend
            elif not isinstance(node.operator, Reshape | Requantize):
                break
            nodes.append(node)
            if isinstance(node.operator, Requantize):
                break
        last, stored, offset = nodes[-1].operator, list(nodes), 0
        raw = nodes[:-1] if isinstance(last, Requantize) else nodes
        try:
            if isinstance(last, Pooling) and last.kind == "mean":
                count = sums.layer.y.taps * sums.layer.x.taps
                output = OutputQuantization.of(self._graph.types[first.results[0]].dtype)
                rounding = Rounding(np.array([1 / count]), lambda x: round_away(x / count), output)
                raw = []
            elif isinstance(last, Requantize) and last.output.dtype in BYTES:
                rounding, offset = self._rounding(nodes[-1], last, filters), -last.zero_point
            else:
                raise StaysOnHost()
            rounding = replace(rounding, output=self._with_clamps(stored, rounding.output))
            store = fit_store(self._chip, rounding, self._graph.steps)
            if (bias + offset + store.bias).any() and "output" not in self._chip.loads:
                raise StaysOnHost("no load of this chip can put a bias into the sums")
        except StaysOnHost as reason:
            if not raw or (reason.args and self._chip.raw_store is None):
                raise
            note = f"the requantization stays on the host: {reason}" if reason.args else None
            return self._raw(sums, raw, bias, note)
        found = MatchedLayer(sums.layer, (sums.source,), stored, {"weights": sums.weights})
        return self._stored(found, store, bias + offset, rounding.output)

    def _rounding(self, node: OperatorNode, operator: Requantize, filters: int) -> Rounding:
        scale, last = operator.scale, self._graph.types[node.operands[0]].shape[-1:]
        shape = (scale.factor if isinstance(scale, Scale) else scale).shape
        if math.prod(shape) > 1 and not (shape[-1:] == last == (math.prod(shape),) == (filters,)):
            raise StaysOnHost(
                "its scale differs from pixel to pixel, as in an average with padding"
            )
        return Rounding.of(scale, operator.output)

    def _raw(
        self, sums: LayerSums, nodes: Sequence[OperatorNode], bias: Array, note: str | None
    ) -> MatchedLayer:
        found = MatchedLayer(
            sums.layer, (sums.source,), nodes, {"weights": sums.weights}, note=note
        )
        if "output" in self._chip.loads:
            return _with_bias(found, bias)
        return replace(found, host_bias=bias.astype(np.int32) if bias.any() else None)

    def _stored(
        self,
        found: MatchedLayer,
        store: StoreSettings,
        bias: Array | int,
        output: OutputQuantization,
    ) -> MatchedLayer:
        found = _with_bias(found, np.asarray(bias + store.bias))
        layer, constants = found.layer, found.constants | store.arrays(found.layer.filters)
        found = replace(found, layer=replace(layer, output=store.stage), constants=constants)
        if (store.stage.low, store.stage.high) == (output.low, output.high):
            return found
        note = (
            "a clamp stays on the host: the chip's store has no such bounds; choose the result's "
            "scale so that the activation's bounds are the ends of its range, or zero"
        )
        return replace(found, host_bounds=(output.low, output.high), note=note)

    def _add(self, node: OperatorNode, add: QuantizedAdd) -> MatchedLayer:
        types = [self._graph.types[x] for x in node.operands]
        if types[0].shape != types[1].shape or not {types[1].dtype, add.output.dtype} <= set(BYTES):
            raise StaysOnHost("the chip adds only 8-bit tensors of one shape")
        left, right = (
            Term(new_buffer("term", [1], self._dtype), zero_point, side.scales, side.sign)
            for side, kind in zip((add.left, add.right), types, strict=True)
            for zero_point in [side.zero_point + self._sums.offset(kind.dtype)]
        )
        nodes = [node]
        output = self._with_clamps(nodes, add.output)
        way = fit_sum(self._chip, left, right, add.scale, output, self._graph.steps)
        layer = replace(flat_layer(self._chip, types[0].shape), inputs=2)
        if way.loads:
            found = MatchedLayer(
                replace(layer, kind="terms", terms=way.loads), node.operands, nodes
            )
        else:
            found = MatchedLayer(
                layer, node.operands, nodes, {"weights": np.array(way.weights, np.int8)}
            )
        return self._stored(found, way.store, way.bias, output)

    def _maximum(self, node: OperatorNode, pooling: Pooling) -> MatchedLayer:
        store, limits = self._chip.narrow_store, np.iinfo(self._dtype)
        if store is None or store.scaling is None:
            raise StaysOnHost("no store of this chip pools")
        stage = OutputStage(
            store.scaling, 0, limits.min, limits.max, False, store.takes("multipliers")
        )
        layer = self._sums.windowed("max_pool", node.operands[0], pooling.windows)
        return MatchedLayer(replace(layer, output=stage), node.operands, [node])


def _with_bias(found: MatchedLayer, bias: Array) -> MatchedLayer:
    if not bias.any():
        return found
    vector = np.broadcast_to(bias, [found.layer.filters]).astype(np.int32)
    layer = replace(found.layer, has_bias=True)
    return replace(found, layer=layer, constants=found.constants | {"bias": vector})
