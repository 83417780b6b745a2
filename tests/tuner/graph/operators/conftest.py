import numpy as np
import pytest
import tvm

from tuner.graph.builder import GraphBuilder
from tuner.graph.passes.context import PassContext
from tuner.graph.passes.pipeline import lower_graph


def _lowered(operator, x, *constants):
    builder = GraphBuilder()
    operands = [builder.input("x", x.shape, str(x.dtype)), *map(builder.constant, constants)]
    return lower_graph(builder.finish([("y", builder.add(operator, *operands))]), PassContext())


def _computed(operator, x, *constants):
    graph = _lowered(operator, x, *constants)
    arrays = {graph.inputs[0]: x}
    for step in graph.steps:
        stored = [arrays.get(t.storage, t.storage.data) for t in step.tensors]
        arguments = [
            tvm.runtime.tensor(np.full(t.shape, 77, t.dtype) if a is None else a.reshape(t.shape))
            for t, a in zip(step.tensors, stored, strict=True)
        ]
        tvm.tirx.build(step.task.func, target="llvm")["main"](*arguments)
        arrays |= {step.tensors[i].storage: arguments[i].numpy() for i in step.task.outputs}
    return arrays[graph.outputs[0].storage].reshape(graph.outputs[0].shape)


@pytest.fixture(scope="session")
def lowered():
    """The tasks of one operator, whose first operand is an input."""
    return _lowered


@pytest.fixture(scope="session")
def computed():
    """The result of one operator, from its untuned tasks."""
    return _computed
