"""The ways in which one call of a Relax operator may have been tuned."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from tuner.errors import InputError
from tuner.graph.passes.context import PassContext
from tuner.graph.passes.pipeline import lower_graph
from tuner.graph.task_graph import Graph
from tuner.relax.calls import is_constant
from tuner.workloads.loading import load_workload
from tuner.workloads.relax.operators import static_shape
from tuner.workloads.relax.reader import graph_of_relax


@dataclass(frozen=True, eq=False)
class Reading:
    """A graph that computes the call, and the value of each of its inputs."""

    graph: Graph
    inputs: Sequence[Any]


def readings(builder: Any, call: Any) -> Iterator[Reading]:
    """As the op spec that says the same, if there is one, and as a model of one operator."""
    arguments = [_resolved(builder, argument) for argument in call.args]
    shapes = [static_shape(each.ty) for each in (*arguments, call)]
    if str(call.op.name) in _SPECS and None not in shapes:
        with contextlib.suppress(InputError):
            yield from _as_spec(call, arguments)
    function, inputs = _alone(call, arguments)
    with contextlib.suppress(InputError):
        yield Reading(
            lower_graph(
                graph_of_relax(tvm.IRModule(), function, {}, "the operator"), PassContext()
            ),
            inputs,
        )


def _as_spec(call: Any, arguments: list[Any]) -> Iterator[Reading]:
    for spec, inputs in _SPECS[str(call.op.name)](call.attrs, *arguments):
        graph = load_workload(f"{spec},dtype={_dtype(inputs[0])}", {}).graph
        given = [(static_shape(each.ty), _dtype(each)) for each in (*inputs, call)]
        if given == [(each.shape, each.dtype) for each in (*graph.inputs, *graph.outputs)]:
            yield Reading(graph, inputs)


def _matmul_specs(_attrs: Any, a: Any, b: Any) -> Iterator[tuple[str, list[Any]]]:
    left, right = _shape(a), _shape(b)
    if len(left) == len(right) and len(left) in (2, 3):
        batch = left[0] if len(left) == 3 else 1
        spec = f"matmul:batch={batch},m={left[-2]},n={right[-1]},k={left[-1]}"
        for const_b in (1, 0) if is_constant(b) else (0, 1):
            yield f"{spec},const_b={const_b}", [a, b]


def _conv2d_specs(attrs: Any, x: Any, w: Any) -> Iterator[tuple[str, list[Any]]]:
    layout, order = str(attrs.data_layout), str(attrs.kernel_layout)
    steps = [{int(n) for n in each} for each in (attrs.strides, attrs.padding, attrs.dilation)]
    if (
        layout != str(attrs.out_layout)
        or sorted(order) != sorted("OIHW")
        or max(map(len, steps)) > 1
    ):
        return
    if order != "OIHW":
        w = _transposed(w, [order.index(axis) for axis in "OIHW"])
    (stride,), (pad,), (dilation,) = steps
    sizes = dict(zip(layout.lower(), _shape(x), strict=True))
    sizes |= {name: size for name, size in zip("k_rs", _shape(w), strict=True) if name != "_"}
    sizes |= {"stride": stride, "pad": pad, "dilation": dilation, "groups": int(attrs.groups)}
    listed = ",".join(f"{name}={size}" for name, size in sizes.items())
    yield f"conv2d:{listed},layout={layout.lower()}", [x, w]


_SPECS = {"relax.matmul": _matmul_specs, "relax.nn.conv2d": _conv2d_specs}


def _transposed(tensor: Any, axes: list[int]) -> Any:
    if is_constant(tensor):
        return relax.const(tensor.value.numpy().transpose(axes).copy(), _dtype(tensor))
    return relax.BlockBuilder().normalize(relax.op.permute_dims(tensor, axes))


def _alone(call: Any, arguments: list[Any]) -> tuple[Any, list[Any]]:
    """A function that makes only this call, and the values that it takes."""
    params: dict[Any, Any] = {}

    def operand(value: Any) -> Any:
        if isinstance(value, relax.Tuple):
            return relax.Tuple([operand(field) for field in value.fields])
        if isinstance(value, relax.Var) and isinstance(value.ty, relax.TensorType):
            return params.setdefault(value, relax.Var(f"x{len(params)}", value.ty))
        return value

    body = relax.Call(call.op, [operand(each) for each in arguments], call.attrs, call.ty_args)
    return relax.Function(
        list(params.values()), relax.BlockBuilder().normalize(body), call.ty
    ), list(params)


def _resolved(builder: Any, value: Any) -> Any:
    """The constant, tuple or shape that a variable stands for, or else the variable."""
    bound = builder.lookup_binding(value) if isinstance(value, relax.Var) else None
    return (
        bound if is_constant(bound) or isinstance(bound, relax.Tuple | relax.ShapeExpr) else value
    )


def _shape(tensor: Any) -> tuple[int, ...]:
    return tuple(static_shape(tensor.ty) or ())


def _dtype(tensor: Any) -> str:
    return str(tensor.ty.dtype.dtype)
