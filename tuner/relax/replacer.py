"""Finds the tasks in a Relax module, and puts scheduled programs in their place.

`tuner.tune` keeps a module's `call_tir` functions whole, and fuses and lays out its operators in
its own way. So a function with operators is written anew from those tasks if they were tuned, and
any other is changed one call at a time.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import tvm
import tvm_ffi
from tvm import relax, s_tir

from search_spaces import ir
from search_spaces.target import Target
from search_spaces.task import Task
from search_spaces.workarounds import begin_dataflow_block, end_block
from tuner.errors import InputError
from tuner.graph.passes.context import PassContext
from tuner.graph.passes.pipeline import lower_graph
from tuner.graph.task_graph import Graph
from tuner.relax.calls import Lowered, constant_of, emit_graph, emit_program, in_form_of, step_names
from tuner.relax.operators import readings
from tuner.workloads.prim_funcs import task_of_prim_func, with_shapes
from tuner.workloads.relax.operators import static_shape
from tuner.workloads.relax.reader import graph_of_relax


class Schedules(Protocol):
    """The source of a pass's scheduled programs. `lowered` and `miss` add to its report."""

    @property
    def target(self) -> Target: ...

    def is_tuned(self, task: Task) -> bool: ...

    def is_offered(self, task: Task) -> bool:
        """Whether `lowered` has a program for the task, tuned or not."""

    def lowered(self, name: str, task: Task) -> Lowered | None: ...

    def miss(self, name: str, reason: str) -> None: ...


def replace_tasks(module: Any, schedules: Schedules) -> Any:
    replacer = _Replacer(module, schedules)
    for name in sorted(str(variable.name_hint) for variable in module.get_global_vars()):
        if isinstance(module[name], relax.Function) and not _belongs_to_a_backend(module[name]):
            replacer.builder_.update_func(module.get_global_var(name), replacer.replaced(name))
    result = replacer.builder_.get()
    used = _functions_called([function for _, function in result.functions_items()])
    for name in replacer.superseded - used:
        if "global_symbol" not in (result[name].attrs or {}):
            del result[name]
    return result


@relax.expr_functor.mutator
class _Replacer(relax.PyExprMutator):
    """A mutator that puts scheduled programs in the place of a Relax function's tasks."""

    def __init__(self, module: Any, schedules: Schedules) -> None:
        super().__init__(module)
        self._module, self._schedules = module, schedules
        self.superseded: set[str] = set()
        # What was left as it is in the current function: its task, or why it has none.
        self._left: list[tuple[str, Task | str]] = []

    def replaced(self, name: str) -> Any:
        function, self._left = self._module[name], []
        graph = self._graph(function)
        if graph is not None and any(self._schedules.is_tuned(step.task) for step in graph.steps):
            return self._written_anew(name, function, graph)
        result = self.visit_expr(function)
        if graph is not None and tvm_ffi.structural_equal(result, function):
            self._left = list(_named_tasks(graph, name))
        for own_name, found in self._left:
            if isinstance(found, str):
                self._schedules.miss(own_name, found)
            else:
                self._schedules.lowered(own_name, found)
        return result

    def visit_call_(self, call: Any) -> Any:
        call = self.visit_expr_post_order(call)
        operator = str(call.op.name).rpartition(".")[2] if isinstance(call.op, tvm.ir.Op) else ""
        if operator == "call_tir":
            return self._replaced_function(call)
        if operator.startswith("call_tir"):
            self._left.append((str(call.args[0].name_hint), f"it is called with {operator}"))
        return self._replaced_operator(call, operator) if _is_operator(call) else call

    def _graph(self, function: Any) -> Graph | None:
        has_operators = any(map(_is_operator, ir.collect(function.body, relax.Call)))
        if has_operators and function.is_pure and _has_only_tensors(function.body.ty):
            with contextlib.suppress(InputError):
                return lower_graph(
                    graph_of_relax(self._module, function, {}, "the module"),
                    PassContext(self._schedules.target),
                )
        return None

    def _written_anew(self, name: str, function: Any, graph: Graph) -> Any:
        builder = self.builder_
        begin_dataflow_block(builder)
        outputs = emit_graph(builder, graph, function.params, self._schedules.lowered, name)
        result = builder.emit_output(in_form_of(function.body.ty, iter(outputs)))
        body = builder.normalize(relax.SeqExpr([end_block(builder)], result))
        self.superseded |= _functions_called(function)
        return relax.Function(function.params, body, function.ret_ty, True, function.attrs)

    def _replaced_function(self, call: Any) -> Any:
        name, func = str(call.args[0].name_hint), self._module[call.args[0]]
        if (func.attrs or {}).get("tirx.is_scheduled") or _is_reshape(func):
            return call
        operands = list(call.args[1].fields)
        try:
            tasks = list(self._tasks_of(func, operands, call.ty_args[0]))
        except InputError as error:
            self._left.append((name, str(error)))
            return call
        task = next(filter(self._schedules.is_tuned, tasks), tasks[0])
        if lowered := self._schedules.is_offered(task) and self._schedules.lowered(name, task):
            self.superseded.add(name)
            return emit_program(self.builder_, name, lowered, operands)
        self._left.append((name, task))
        return call

    def _tasks_of(self, func: Any, operands: list[Any], result: Any) -> Iterator[Task]:
        """With the constants that this call has, with those it declares, and with none."""
        results = list(result.fields) if isinstance(result, relax.TupleType) else [result]
        shapes = [static_shape(ty) for ty in (*(operand.ty for operand in operands), *results)]
        static = [shape for shape in shapes if shape is not None]
        if len(static) < len(shapes):
            raise InputError("its sizes are symbolic; bind them with BindSymbolicVars")
        declared = task_of_prim_func(with_shapes(func, static, []), {}, "it")
        if declared.outputs != tuple(range(len(operands), len(shapes))):
            raise InputError("it does not write just its last parameters")
        known = [
            i for i, each in enumerate(operands) if constant_of(self.builder_, each) is not None
        ]
        for constants in dict.fromkeys([frozenset(known), declared.constants, frozenset()]):
            yield Task.of(declared.original, constants)

    def _replaced_operator(self, call: Any, name: str) -> Any:
        found = list(readings(self.builder_, call))
        for wanted in (self._schedules.is_tuned, self._schedules.is_offered):
            for reading in found:
                if any(wanted(step.task) for step in reading.graph.steps):
                    find = self._schedules.lowered
                    outputs = emit_graph(self.builder_, reading.graph, reading.inputs, find, name)
                    return in_form_of(call.ty, iter(outputs))
        if found:
            self._left += _named_tasks(found[0].graph, name)
        else:
            self._left.append((name, "its sizes are symbolic, or tuning does not support it"))
        return call


def _named_tasks(graph: Graph, name: str) -> Iterator[tuple[str, Task]]:
    return zip(step_names(graph, name), (step.task for step in graph.steps), strict=True)


def _is_operator(call: Any) -> bool:
    gives_tensors = isinstance(call.op, tvm.ir.Op) and _has_only_tensors(call.ty)
    return gives_tensors and call.op.get_attr("FLegalize") is not None


def _is_reshape(func: Any) -> bool:
    """TVM makes it a view, which no schedule can beat."""
    return isinstance(func.body, s_tir.SBlockRealize) and relax.analysis.has_reshape_pattern(func)


def _has_only_tensors(ty: Any) -> bool:
    if isinstance(ty, relax.TupleType):
        return all(map(_has_only_tensors, ty.fields))
    return isinstance(ty, relax.TensorType)


def _functions_called(root: Any) -> set[str]:
    return {str(variable.name_hint) for variable in ir.collect(root, tvm.ir.GlobalVar)}


def _belongs_to_a_backend(function: Any) -> bool:
    return any(key in (function.attrs or {}) for key in ("Codegen", "Composite", "Primitive"))
