"""Cuts our reading of a model at the tensors that its runtime has too, and evaluates the pieces."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer
from search_spaces.task import Task
from tuner.checking.error_bounds import Array, BoundedValue, numpy_type
from tuner.checking.reference import OutputPart, expect, output_parts
from tuner.checking.sampling import Effort
from tuner.graph.evaluator import NotEvaluable
from tuner.graph.operator_graph import OperatorGraph
from tuner.graph.passes.context import PassContext
from tuner.graph.passes.pipeline import lower_graph
from tuner.graph.task_graph import Graph, Tensor

_WHOLE = Effort(2**62, 2**62)
#: The runtime's rounding errors and ours.
_SLACK = 2.0


@dataclass(frozen=True, eq=False)
class Segment:
    """The operators that make one named tensor from the named tensors before it."""

    node: str
    operators: OperatorGraph
    context: PassContext

    @property
    def name(self) -> str:
        return self.operators.outputs[0][0]

    @property
    def sources(self) -> list[str]:
        return [self.operators.names[value] for value in self.operators.inputs]

    @property
    def kind(self) -> tuple[str, ...]:
        """Segments of one kind are likely to be misread alike."""
        operators = [node.operator for node in self.operators.nodes]
        return tuple(str(getattr(each, "name", type(each).__name__)) for each in operators)

    @cached_property
    def graph(self) -> Graph:
        return lower_graph(self.operators, self.context)


def segments_of(
    graph: OperatorGraph, names: Mapping[Buffer, str], context: PassContext
) -> list[Segment]:
    """In the model's order. `names` has the values to cut at."""
    producers, order = graph.producers(), {node: i for i, node in enumerate(graph.nodes)}
    variable = variable_values(graph)
    names = {**{value: graph.names[value] for value in graph.inputs}, **names}

    def segment(result: Buffer) -> Segment:
        nodes, constants = {producers[result]}, {}
        inputs: dict[Buffer, None] = {}
        waiting = list(producers[result].operands)
        while waiting:
            value = waiting.pop()
            if value in graph.constants:
                constants[value] = graph.constants[value]
            elif value in names and value in variable:
                inputs[value] = None
            elif producers[value] not in nodes:
                nodes.add(producers[value])
                waiting += producers[value].operands
        operators = replace(
            graph,
            inputs=tuple(inputs),
            outputs=((names[result], result),),
            nodes=tuple(sorted(nodes, key=order.__getitem__)),
            constants=constants,
            names=names,
        )
        return Segment(producers[result].origin or names[result], operators, context)

    results = (result for node in graph.nodes for result in node.results)
    return [segment(result) for result in results if result in names and result in variable]


def variable_values(graph: OperatorGraph) -> Collection[Buffer]:
    """Those that depend on an input."""
    variable = set(graph.inputs)
    for node in graph.nodes:
        if not variable.isdisjoint(node.operands):
            variable.update(node.results)
    return variable


def evaluate_graph(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The outputs, with each step computed in NumPy and rounded as a kernel might."""
    known = {tensor: BoundedValue(x) for tensor, x in zip(graph.inputs, inputs, strict=True)}
    for step in graph.steps:
        given = {i: _read(known, step.tensors[i]) for i in step.task.inputs}
        for part in _step_parts(step.task, given, _WHOLE, 0):
            tensor = step.tensors[part.position]
            known[tensor.storage] = BoundedValue(_stored(part.wanted.value, tensor.dtype))
    return [_read(known, tensor).value for tensor in graph.outputs]


def bounded_result(
    graph: Graph, inputs: Sequence[BoundedValue], effort: Effort
) -> tuple[tuple[int, ...], list[OutputPart]]:
    """The only output, with the bound of two kernels' errors. Its last step may be sampled.

    The parts index the output under the shape that comes with them.
    """
    known, (output,) = dict(zip(graph.inputs, inputs, strict=True)), graph.outputs
    for step in graph.steps:
        given = {i: _read(known, step.tensors[i]) for i in step.task.inputs}
        last = [i for i in step.task.outputs if step.tensors[i].storage is output.storage]
        parts = _step_parts(step.task, given, effort if last else _WHOLE, _SLACK)
        if last:
            return step.tensors[last[0]].shape, [part for part in parts if part.position in last]
        known |= {step.tensors[part.position].storage: part.wanted for part in parts}
    return output.shape, [OutputPart(0, _read(known, output))]


def _step_parts(
    task: Task, given: Mapping[int, BoundedValue], effort: Effort, slack: float
) -> Sequence[OutputPart]:
    try:
        return output_parts(task, given, slack, worst_case=True, effort=effort)
    except NotEvaluable:
        params = task.func.params
        arrays = {i: _stored(each.value, ir.dtype_of(params[i])) for i, each in given.items()}
        return expect(task, arrays, worst_case=True).estimates(slack)


def _read(known: Mapping[Tensor, BoundedValue], tensor: Tensor) -> BoundedValue:
    if (data := tensor.storage.data) is not None:
        return BoundedValue(data.reshape(tensor.shape))
    whole = known[tensor.storage]
    error = None if whole.error is None else whole.error.reshape(tensor.shape)
    return BoundedValue(whole.value.reshape(tensor.shape), error)


def _stored(values: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(values).astype(numpy_type(dtype))
