"""The one-step graph of an op spec."""

from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer
from search_spaces.stages import Stage
from tuner.graph import loop_nests
from tuner.graph.formulas import compute, follow, literal, load, new_buffer, task_of
from tuner.graph.function_graph import graph_of_task
from tuner.graph.loop_nests import widened
from tuner.graph.shapes import Window
from tuner.graph.task_graph import Graph
from tuner.workloads.specs import AddSpec, Conv2dSpec, MatmulSpec, Spec


def graph_of_spec(spec: Spec) -> Graph:
    match spec:
        case MatmulSpec():
            return _matmul(spec)
        case Conv2dSpec():
            return _conv2d(spec)
        case AddSpec():
            return _add(spec)


def _matmul(spec: MatmulSpec) -> Graph:
    batch = (spec.batch,) if spec.batch != 1 else ()
    a = new_buffer("a", (*batch, spec.m, spec.k), spec.dtype)
    b = new_buffer("b", (*batch, spec.k, spec.n), spec.dtype)
    variables, constants = ([a], [b]) if spec.const_b else ([a, b], [])
    return _with_epilogue(spec, variables, constants, [loop_nests.matmul(a, b, batch)], -1)


def _conv2d(spec: Conv2dSpec) -> Graph:
    axes = {"nchw": "ncyx", "nhwc": "nyxc"}[spec.layout]
    sizes = {"n": spec.n, "c": spec.c, "y": spec.h, "x": spec.w}
    x = new_buffer("x", [sizes[name] for name in axes], spec.dtype)
    w = new_buffer("w", (spec.k, spec.c // spec.groups, *spec.window), spec.dtype)
    windows = [Window(n, spec.stride, spec.dilation, spec.pad, spec.pad) for n in spec.window]
    stages = loop_nests.convolution(
        x, w, windows, groups=spec.groups, x_axes=axes, result_axes=axes.replace("c", "k")
    )
    return _with_epilogue(spec, [x], [w], stages, axes.index("c"))


def _add(spec: AddSpec) -> Graph:
    a, b = (new_buffer(name, (spec.m, spec.n), spec.dtype) for name in "ab")
    extents = {"i": spec.m, "j": spec.n}
    add = compute("add", extents, lambda *at: widened(load(a, at)) + widened(load(b, at)))
    return _graph([a, b], [], [add])


def _with_epilogue(
    spec: MatmulSpec | Conv2dSpec,
    variables: list[Buffer],
    constants: list[Buffer],
    stages: list[Stage],
    bias_axis: int,
) -> Graph:
    total = stages[-1].buffer
    dtype = ir.dtype_of(total)
    if spec.bias:
        bias = new_buffer("bias", [ir.shape_of(total)[bias_axis]], dtype)
        constants.append(bias)
        stages.append(follow("bias", stages[-1], lambda v, at: v + load(bias, [at[bias_axis]])))
    if spec.relu:
        stages.append(follow("relu", stages[-1], lambda v, _: tirx.Max(v, literal(0, dtype))))
    return _graph(variables, constants, stages)


def _graph(variables: list[Buffer], constants: list[Buffer], stages: Sequence[Stage]) -> Graph:
    *earlier, last = stages
    out = tirx.Var("out", last.buffer.ty)
    inputs = [*variables, *constants]
    positions = range(len(variables), len(inputs))
    return graph_of_task(task_of([*inputs, out], [*earlier, replace(last, buffer=out)], positions))
