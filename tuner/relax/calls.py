"""Writes calls of tasks and of their scheduled programs into a Relax function."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import tvm
from tvm import relax, s_tir

from search_spaces import ir
from search_spaces.ir import Buffer, PrimFunc
from search_spaces.program import Program
from search_spaces.task import Task
from tuner.graph.folding import fold_function
from tuner.graph.task_graph import Graph, Tensor

# FuseOps leaves a function of this pattern alone.
_OPAQUE = 8


@dataclass(frozen=True, eq=False)
class Lowered:
    """A program and its `kernel`, which is a PrimFunc or the name of a compiled function."""

    program: Program
    kernel: PrimFunc | str


#: From a name and a task to what runs in its place, or None to leave it as it is.
Finder: TypeAlias = Callable[[str, Task], Lowered | None]


def as_opaque_kernel(func: PrimFunc) -> PrimFunc:
    """Marked so that no later pass fuses it or schedules it again."""
    if not isinstance(func.body, s_tir.SBlockRealize):
        # RewriteDataflowReshape fails on a function that has no root block.
        root = s_tir.SBlock([], [], [], "root", func.body)
        func = func.with_body(s_tir.SBlockRealize([], True, root))
    return _private(func).with_attr({"op_pattern": _OPAQUE, "tirx.is_scheduled": True})


def emit_program(builder: Any, name: str, lowered: Lowered, operands: Sequence[Any]) -> Any:
    """The call of the kernel. `operands` are the task's inputs. Constants are prepared now."""
    program, prepared = lowered.program, []
    if program.prepare is not None:
        constants = [operands[position] for position in program.prepare_inputs]
        data = [constant_of(builder, each) for each in constants]
        if all(array is not None for array in data):
            prepared = [
                relax.const(array, str(array.dtype))
                for array in fold_function(program.prepare, data)
            ]
        else:
            prepare = as_opaque_kernel(program.prepare)
            prepared = _fields(
                builder, _call(builder, f"{name}_prepare", prepare, constants, program.prepared)
            )
    inputs = [*(operands[position] for position in program.kernel_inputs), *prepared]
    results = list(program.kernel.params)[len(inputs) :]
    if isinstance(lowered.kernel, str):
        return relax.call_dps_packed(lowered.kernel, inputs, _type_of(results))
    return _call(builder, f"{name}_tuned", as_opaque_kernel(lowered.kernel), inputs, results)


def emit_graph(
    builder: Any, graph: Graph, inputs: Sequence[Any], find: Finder, name: str
) -> list[Any]:
    """Emits every step, and returns the graph's outputs."""
    values: dict[Tensor, Any] = dict(zip(graph.inputs, inputs, strict=True))

    def value_of(tensor: Tensor) -> Any:
        if tensor not in values:
            whole = tensor.storage
            if whole.data is not None:
                values[tensor] = relax.const(whole.data.reshape(tensor.shape), tensor.dtype)
            elif tensor.shape == whole.shape:
                values[tensor] = values[whole]
            else:
                values[tensor] = builder.emit(relax.op.reshape(values[whole], tensor.shape))
        return values[tensor]

    for own_name, step in zip(step_names(graph, name), graph.steps, strict=True):
        task = step.task
        operands = [value_of(step.tensors[position]) for position in task.inputs]
        if lowered := find(own_name, task):
            call = emit_program(builder, own_name, lowered, operands)
        else:
            results = [task.original.params[position] for position in task.outputs]
            call = _call(builder, own_name, _private(task.original), operands, results)
        for position, value in zip(task.outputs, _fields(builder, call), strict=True):
            tensor = step.tensors[position]
            if tensor.shape != tensor.storage.shape:
                value = builder.emit(relax.op.reshape(value, tensor.storage.shape))
            values[tensor.storage] = value
    return [value_of(tensor) for tensor in graph.outputs]


def step_names(graph: Graph, name: str) -> list[str]:
    return [name] if len(graph.steps) == 1 else [f"{name}_{i}" for i in range(len(graph.steps))]


def in_form_of(ty: Any, tensors: Iterator[Any]) -> Any:
    """The tensors, in tuples where the type has them."""
    if isinstance(ty, relax.TupleType):
        return relax.Tuple([in_form_of(field, tensors) for field in ty.fields])
    return next(tensors)


def constant_of(builder: Any, value: Any) -> Any:
    """The values of a constant tensor as a NumPy array, or None for anything else."""
    while isinstance(value, relax.Var):
        value = builder.lookup_binding(value)
    return value.value.numpy() if is_constant(value) else None


def is_constant(value: Any) -> bool:
    return isinstance(value, tvm.ir.GenericConst) and isinstance(value.ty, relax.TensorType)


def _call(
    builder: Any, name: str, func: PrimFunc, inputs: Sequence[Any], results: Sequence[Buffer]
) -> Any:
    return relax.call_tir(builder.add_func(func, name), list(inputs), _type_of(results))


def _type_of(results: Sequence[Buffer]) -> Any:
    types = [relax.TensorType(ir.shape_of(each), ir.dtype_of(each)) for each in results]
    return types if len(types) > 1 else types[0]


def _fields(builder: Any, call: Any) -> list[Any]:
    value = builder.emit(call)
    if isinstance(value.ty, relax.TupleType):
        return [builder.emit(relax.TupleGetItem(value, i)) for i in range(len(value.ty.fields))]
    return [value]


def _private(func: PrimFunc) -> PrimFunc:
    # The positions in this attribute are no longer those of the parameters.
    return func.without_attr("global_symbol").without_attr("layout_free_buffers")
