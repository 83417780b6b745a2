"""Reads a Relax function into an operator graph, one call at a time.

Each call's type is worked out anew from the values of its arguments, so a size that the module
computes from other sizes is a number here, or a formula of the ranges.
"""

from collections.abc import Mapping, Sequence
from string import digits
from typing import Any

import tvm
from tvm import relax, tirx

from search_spaces import ir
from search_spaces.errors import NotApplicable, tvm_reason
from search_spaces.ir import Buffer, PrimFunc
from search_spaces.size_expressions import range_of, size_of
from search_spaces.sizes import NeedsOneSize, largest
from search_spaces.stages import new_stage, read_stages
from tuner.errors import InputError
from tuner.graph.builder import GraphBuilder
from tuner.graph.errors import Malformed, Unsupported
from tuner.graph.formulas import INDEX, index
from tuner.graph.operator_graph import OperatorGraph
from tuner.graph.operators.general import OpaqueFunction
from tuner.workloads.dims import check_dims_match
from tuner.workloads.prim_funcs import with_shapes
from tuner.workloads.refusals import unsupported_operators
from tuner.workloads.relax.operators import OPERATORS, static_shape

# A buffer for a tensor, a tuple of ints for a shape, a list for a tuple, or a scalar expression.
Value = Any


def graph_of_relax(
    module: Any,
    entry: Any,
    dims: Mapping[str, int],
    where: str,
    *,
    names: tuple[Sequence[str], Sequence[str]] | None = None,
    keep_kernels: bool = True,
) -> OperatorGraph:
    """`entry` is a function of `module`. `names` are those of the inputs and of the outputs.

    With `keep_kernels`, the module's PrimFuncs are somebody's own work, and stay as written.
    """
    builder = GraphBuilder()
    shapes = [_declared_shape(param, where) for param in entry.params]
    symbols = ir.collect(shapes, tirx.Var)
    check_dims_match(where, [str(symbol.name) for symbol in symbols], dims)
    reader = _RelaxReader(builder, module, [], keep_kernels=keep_kernels)
    reader.values |= {symbol: index(dims[str(symbol.name)]) for symbol in symbols}
    input_names = names[0] if names else [str(param.name) for param in entry.params]
    try:
        inputs = [
            builder.input(name, reader.value_of(param.ty.shape), str(param.ty.dtype.dtype))
            for name, param in zip(input_names, entry.params, strict=True)
        ]
        outputs = reader.tensors_in(reader.run(entry, inputs))
    except (_Unreadable, NeedsOneSize) as error:
        reader.refused.append(str(error))
    except _EmptyResult as error:
        raise InputError(
            f"{where}: the input of a {error} is smaller than its window; use larger input sizes"
        ) from None
    if reader.refused:
        raise unsupported_operators(where, reader.refused)
    output_names = names[1] if names else [f"out{i}" for i in range(len(outputs))]
    if len(output_names) != len(outputs):
        raise InputError(f"{where} has an output that is a sequence; give each tensor its own")
    return builder.finish(list(zip(output_names, outputs, strict=True)))


def _declared_shape(param: Any, where: str) -> Any:
    if not isinstance(param.ty, relax.TensorType) or param.ty.shape is None or not param.ty.dtype:
        raise InputError(
            f"{where}: parameter {param.name} is not a tensor of known shape and dtype; "
            'declare it as in R.Tensor(("n", 64), "float32")'
        )
    return param.ty.shape.values


class _Unreadable(Exception):
    """The error that names an operator that cannot be read."""


class _EmptyResult(Exception):
    """The error that names a layer that has no element to compute."""


class _RelaxReader:
    """The reader of a module. With `operator`, that is TVM's expansion of one operator."""

    def __init__(
        self,
        builder: GraphBuilder,
        module: Any,
        refused: list[str],
        operator: str | None = None,
        *,
        keep_kernels: bool = False,
    ) -> None:
        self.values: dict[Any, Value] = {}
        self.refused = refused
        self._builder = builder
        self._module = module
        self._operator = operator
        self._keep_kernels = keep_kernels

    def run(self, function: Any, arguments: Sequence[Value]) -> Value:
        for param, argument in zip(function.params, arguments, strict=True):
            self._bind(param, argument)
        return self.value_of(function.body)

    def value_of(self, expr: Any) -> Value:
        if isinstance(expr, tirx.Var):
            if expr not in self.values and (size := range_of(expr)) is not None:
                return index(size)
            if expr not in self.values:
                raise _Unreadable(self.refused[0] if self.refused else f"the size {expr.name}")
            return self.values[expr]
        if isinstance(expr, relax.SeqExpr):
            for binding in (binding for block in expr.blocks for binding in block.bindings):
                self._read_binding(binding)
            return self.value_of(expr.body)
        if isinstance(expr, tvm.ir.GenericConst) and isinstance(expr.ty, relax.TensorType):
            return self._builder.constant(expr.value.numpy())
        if isinstance(expr, relax.Tuple):
            return [self.value_of(field) for field in expr.fields]
        if isinstance(expr, relax.TupleGetItem):
            return self.value_of(expr.tuple_value)[expr.index]
        if isinstance(expr, relax.ShapeExpr):
            return tuple(size_of(self.value_of(extent)) for extent in expr.values)
        if isinstance(expr, relax.If):
            return self.value_of(expr.true_branch if self._holds(expr.cond) else expr.false_branch)
        if isinstance(expr, relax.Call) and not isinstance(expr.ty, tvm.ir.PrimType):
            return self._call(expr)
        if isinstance(expr.ty, tvm.ir.PrimType) and (symbols := ir.variables_in(expr)):
            sizes = {symbol: self.value_of(symbol) for symbol in symbols}
            return tvm.sym.Analyzer().simplify(ir.substitute(expr, sizes))
        return expr

    def tensors_in(self, value: Value) -> list[Buffer]:
        if isinstance(value, list):
            return [tensor for item in value for tensor in self.tensors_in(item)]
        if isinstance(value, tuple | tirx.IntImm):
            return [self._builder.sizes(value if isinstance(value, tuple) else int(value))]
        if not _is_tensor(value):
            raise _Unreadable("a result that is not a tensor")
        return [value]

    def _read_binding(self, binding: Any) -> None:
        try:
            self._bind(binding.var, self.value_of(binding.value))
            self._label(binding.var)
        except _Unreadable as error:
            if self._operator:
                raise
            # Reading goes on where it can, so that one message names every such operator.
            self.refused.append(str(error))
            if (shape := static_shape(binding.var.ty)) is not None:
                dtype = str(binding.var.ty.dtype.dtype)
                self.values[binding.var] = self._builder.input("unread", shape, dtype)

    def _label(self, var: Any) -> None:
        if not self._operator:
            name, value = str(var.name), self.values[var]
            self._builder.label(name, {name: value} if _is_tensor(value) else {})

    def _bind(self, var: Any, value: Value) -> None:
        """Also binds the symbolic sizes that the variable's type names."""
        self.values[var] = value
        declared = getattr(var.ty, "shape", var.ty)
        sizes = ir.shape_of(value) if _is_tensor(value) else value
        if isinstance(sizes, tuple) and getattr(declared, "values", None) is not None:
            for extent, size in zip(declared.values, sizes, strict=True):
                if isinstance(extent, tirx.Var):
                    self.values[extent] = index(size)

    def _holds(self, condition: Any) -> bool:
        value = self.value_of(condition)
        known = self._builder.data_of(value) if _is_tensor(value) else getattr(value, "value", None)
        if known is None:
            raise _Unreadable("If (on a condition that depends on an input)")
        return bool(known)

    def _call(self, call: Any) -> Value:
        if isinstance(call.op, tvm.ir.GlobalVar) and isinstance(
            callee := self._module[call.op], relax.Function
        ):
            return self.run(callee, [self.value_of(argument) for argument in call.args])
        if not isinstance(call.op, tvm.ir.Op):
            raise _Unreadable(str(getattr(call.op, "global_symbol", "a call of a function value")))
        name = str(call.op.name).removeprefix("relax.")
        if name == "call_tir":
            return self._call_tir(call)
        if name.startswith("call_"):
            raise _Unreadable(self._operator or str(getattr(call.args[0], "global_symbol", name)))
        return self._call_operator(name, call, [self.value_of(argument) for argument in call.args])

    def _call_operator(self, name: str, call: Any, arguments: list[Value]) -> Value:
        params: dict[Buffer, Any] = {}
        operands = [_operand(argument, params) for argument in arguments]
        untyped = relax.Call(call.op, operands, call.attrs, call.ty_args)
        try:
            typed = relax.BlockBuilder().normalize(untyped)
        except Exception as error:
            raise _Unreadable(f"{name} ({tvm_reason(error)})") from error
        if name.startswith("nn.") and any(largest(n) < 1 for n in static_shape(typed.ty) or ()):
            raise _EmptyResult(name)
        try:
            result = OPERATORS[name](self._builder, typed, arguments) if name in OPERATORS else None
        except (Malformed, Unsupported) as fault:
            raise _Unreadable(f"{name} ({fault})") from None
        if result is not None:
            return result
        if self._operator and name == self._operator:
            raise _Unreadable(name)
        expanded = _expanded(name, typed, list(params.values()))
        reader = _RelaxReader(self._builder, expanded, self.refused, name)
        return reader.run(expanded["main"], list(params))

    def _call_tir(self, call: Any) -> Value:
        given = self.value_of(call.args[1])
        tensors = [value for value in given if _is_tensor(value)]
        scalars = [value for value in given if not _is_tensor(value)]
        scalars += self.value_of(call.args[2]) if len(call.args) > 2 else []
        is_tuple = isinstance(call.ty_args[0], relax.TupleType)
        results = call.ty_args[0].fields if is_tuple else call.ty_args[:1]
        shapes = [*map(ir.shape_of, tensors), *(self.value_of(ty.shape) for ty in results)]
        func = with_shapes(self._module[call.args[0]], shapes, scalars)
        if not all(ir.is_buffer(param) for param in func.params):
            raise _Unreadable(f"{call.args[0].name_hint} (no value for a scalar parameter)")
        name = (self._operator or str(call.args[0].name_hint).rstrip(digits)).rpartition(".")[2]
        outputs = None if self._keep_kernels else _add_stages(self._builder, name, func, tensors)
        outputs = outputs or self._builder.add_with_results(OpaqueFunction(func), *tensors)
        return outputs if is_tuple else outputs[0]


def _add_stages(
    builder: GraphBuilder, name: str, func: PrimFunc, arguments: Sequence[Buffer]
) -> list[Buffer] | None:
    """None for a function that is not a list of stages, and so must stay whole."""
    try:
        stages = read_stages(func)
    except NotApplicable:
        return None
    written, results = {stage.buffer for stage in stages}, list(func.params)[len(arguments) :]
    index_types = {ir.dtype_of(axis.var) for stage in stages for axis in stage.axes}
    if not written.issuperset(results) or index_types - {INDEX}:
        return None
    tensors = dict(zip(func.params, arguments, strict=False))
    for stage in stages:
        value = ir.substitute(stage.value, tensors)
        called = "pad" if "pad" in stage.name.lower() else name
        ours = new_stage(called, stage.axes, value, stage.reducer, stage.init)
        tensors[stage.buffer] = builder.formula(ours)
    return [tensors[result] for result in results]


def _expanded(name: str, call: Any, params: list[Any]) -> Any:
    """A module that computes one call in TVM's own formulas."""
    expand = call.op.get_attr("FLegalize")
    is_dynamic = isinstance(call.ty, relax.TensorType) and static_shape(call.ty) is None
    if expand is None or is_dynamic:
        raise _Unreadable(name)
    builder, fault = relax.BlockBuilder(), None
    with builder.function("main", params):
        try:
            result = builder.emit(expand(builder, call))
        except Exception as error:
            # A builder that is left half way prints a warning when it is collected.
            result, fault = relax.Tuple([]), error
        builder.emit_func_output(result)
    if fault:
        raise _Unreadable(f"{name} ({tvm_reason(fault)})") from fault
    return builder.get()


def _is_tensor(value: Value) -> bool:
    return isinstance(value, tirx.Var) and ir.is_buffer(value)


def _operand(value: Value, params: dict[Buffer, Any]) -> Any:
    """A value as a Relax expression of static type. Each tensor gets a variable in `params`."""
    if isinstance(value, list):
        return relax.Tuple([_operand(item, params) for item in value])
    if isinstance(value, tuple):
        return relax.ShapeExpr(list(map(index, value)))
    if _is_tensor(value):
        ty = relax.TensorType(list(value.shape), ir.dtype_of(value))
        return params.setdefault(value, relax.Var("x", ty))
    return value
