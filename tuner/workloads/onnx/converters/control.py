"""Branches, loops, sequences and optionals. Loops are unrolled, so the sizes must decide them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from search_spaces.ir import Buffer
from tuner.graph.errors import Unsupported, require
from tuner.graph.shapes import axes_within
from tuner.workloads.onnx.converters.indexing import at_step
from tuner.workloads.onnx.converters.movement import joined, pieces, stacked
from tuner.workloads.onnx.node import OnnxNode, Value
from tuner.workloads.onnx.table import converter
from tuner.workloads.onnx.walk import Subgraph

MOST_STEPS = 4096


def steps_of(count: int) -> range:
    if count > MOST_STEPS:
        raise Unsupported(f"with more than {MOST_STEPS:,} steps")
    return range(count)


@converter("If")
def _if(node: OnnxNode, *, then_branch: Subgraph, else_branch: Subgraph) -> tuple[Value, ...]:
    """If an input decides, both branches are computed, which is safe as no operator can fail."""
    if (known := node.known(0)) is not None:
        return tuple((then_branch if known.item() else else_branch)())
    builder, results = node.builder, []
    for pair in zip(then_branch(), else_branch(), strict=True):
        a, b = map(node.reader.tensor_of, pair)
        if builder.shape(a) != builder.shape(b):
            raise Unsupported(
                "whose branches differ in shape, on a condition that an input decides"
            )
        results.append(node.apply("Where", builder.reshape(node.tensor(), ()), a, b))
    return tuple(results)


@converter("Loop")
def _loop(node: OnnxNode, *, body: Subgraph) -> tuple[Value, ...]:
    """A loop without a condition among its inputs ignores the one that its body gives."""
    most = node.integer(0, "a count of steps", MOST_STEPS + 1)
    goes_on, state = node.value(1) if node.has(1) else np.array(True), list(node.inputs[2:])
    rows: list[list[Value]] = []
    while len(rows) < most:
        if (known := node.reader.array_of(goes_on)) is None:
            raise Unsupported("with a condition computed from an input")
        if not known.item():
            break
        step = steps_of(len(rows) + 1)[-1]
        condition, *results = body(np.array(step), goes_on, *state, is_repeated=True)
        goes_on, state = condition if node.has(1) else goes_on, results[: len(state)]
        rows.append(results[len(state) :])
    _require_a_step(node, rows, len(state))
    return *state, *(_stacked(node, column, 0) for column in zip(*rows, strict=True))


@converter("Scan")
def _scan(
    node: OnnxNode,
    *,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    if node.opset < 9:
        raise Unsupported("of opset 8")
    first = len(node.inputs) - num_scan_inputs
    state, scanned, rows = list(node.inputs[:first]), node.tensors()[first:], []
    axes = [node.axis(a, first + i) for i, a in enumerate(scan_input_axes or [0] * len(scanned))]
    lengths = {node.builder.shape(x)[axis] for x, axis in zip(scanned, axes, strict=True)}
    require(len(lengths) == 1, "the inputs that it scans differ in length")
    steps = steps_of(lengths.pop())
    for step in steps:
        each = zip(scanned, axes, scan_input_directions or [0] * len(scanned), strict=True)
        slices = [
            at_step(node.builder, x, a, steps[~step if back else step]) for x, a, back in each
        ]
        results = body(*state, *slices, is_repeated=True)
        state = results[:first]
        rows.append(results[first:])
    _require_a_step(node, rows, first)
    columns = list(zip(*rows, strict=True))
    orders = (given or [0] * len(columns) for given in (scan_output_axes, scan_output_directions))
    outputs = zip(columns, *orders, strict=True)
    return *state, *(_stacked(node, y[::-1] if back else y, axis) for y, axis, back in outputs)


def _require_a_step(node: OnnxNode, rows: Sequence[object], states: int) -> None:
    if not rows and any(node.outputs[states:]):
        raise Unsupported("that collects the results of its steps, and takes none")


def _stacked(node: OnnxNode, values: Sequence[Value], axis: int) -> Buffer:
    return stacked(node.builder, [node.reader.tensor_of(value) for value in values], axis)


def _sequence(node: OnnxNode) -> list[Value]:
    require(isinstance(node.value(), list), "its input is not a sequence")
    return list(node.value())


def _position(node: OnnxNode, position: int, default: int | None, last: int) -> int:
    at, length = node.integer(position, "a position", default), len(node.value())
    require(-length <= at <= last, f"position {at} lies outside a sequence of {length}")
    return at


@converter("SequenceEmpty", "SequenceConstruct")
def _sequence_construct(node: OnnxNode, *, dtype: int = 1) -> list[Value]:
    return list(node.inputs)


@converter("SequenceLength")
def _sequence_length(node: OnnxNode) -> Value:
    return np.array(len(_sequence(node)), "int64")


@converter("SequenceAt")
def _sequence_at(node: OnnxNode) -> Value:
    items = _sequence(node)
    return items[_position(node, 1, None, len(items) - 1)]


@converter("SequenceInsert")
def _sequence_insert(node: OnnxNode) -> list[Value]:
    items = _sequence(node)
    items.insert(_position(node, 2, len(items), len(items)), node.value(1))
    return items


@converter("SequenceErase")
def _sequence_erase(node: OnnxNode) -> list[Value]:
    items = _sequence(node)
    del items[_position(node, 1, -1, len(items) - 1)]
    return items


@converter("ConcatFromSequence")
def _concat_from_sequence(node: OnnxNode, *, axis: int, new_axis: int = 0) -> Buffer:
    parts = [node.reader.tensor_of(item) for item in _sequence(node)]
    return (stacked if new_axis else joined)(node.builder, parts, axis)


@converter("SplitToSequence")
def _split_to_sequence(node: OnnxNode, *, axis: int = 0, keepdims: int = 1) -> list[Value]:
    (axis,) = axes_within([axis], len(node.shape()))
    sizes, extent = node.integers(1, "sizes", [1]), node.shape()[axis]
    if not node.has(1) or not node.shape(1):
        require(sizes[0] > 0, "its parts have no length")
        sizes = [min(sizes[0], extent - i * sizes[0]) for i in steps_of(-(-extent // sizes[0]))]
    parts = pieces(node.builder, node.tensor(), axis, sizes)
    return parts if keepdims or node.has(1) else [node.apply("Squeeze", x, [axis]) for x in parts]


@converter("Optional")
def _optional(node: OnnxNode, *, type: Any = None) -> Value:
    return node.value() if node.has(0) else None


@converter("OptionalGetElement")
def _optional_get_element(node: OnnxNode) -> Value:
    return node.value()


@converter("OptionalHasElement")
def _optional_has_element(node: OnnxNode) -> Value:
    return np.array(node.has(0))
