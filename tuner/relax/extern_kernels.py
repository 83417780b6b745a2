"""Hand-written kernels for Relax operators."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import tvm
from tvm import relax, tirx

from search_spaces import ir
from search_spaces.ir import Expr, PrimFunc, Var
from tuner.errors import InputError
from tuner.relax.calls import as_opaque_kernel
from tuner.relax.external_modules import compile_c, with_library
from tuner.relax.prototypes import function_name, kernel_of_prototype
from tuner.system.compiler import find_compiler
from tuner.system.paths import expand_home

File = str | os.PathLike[str]


def legalize_with(
    kernels: Mapping[str, Any], *, sources: File | Sequence[File] = (), cc: str | None = None
) -> Any:
    """A pass that runs `LegalizeOps` with your own kernels for some operators.

    `kernels` maps a name such as `relax.matmul` to a PrimFunc, to the prototype of a C function,
    or to a list of those. A call gets the first whose dtypes and shapes fit it, or else TVM's own.
    `sources` are C or object files, which `cc` compiles into the module.
    """
    lists = {
        _operator(name): list(given) if isinstance(given, list | tuple) else [given]
        for name, given in kernels.items()
    }
    functions = {name: [_kernel(name, each) for each in given] for name, given in lists.items()}
    files = [sources] if isinstance(sources, str | os.PathLike) else list(sources)
    needed = [function_name(k) for given in lists.values() for k in given if isinstance(k, str)]
    library = None
    if files:
        library = compile_c(find_compiler(cc, None), [expand_home(f) for f in files], needed)

    def run(module: Any, _context: Any) -> Any:
        mappings = [_Mapping(name, each) for name, each in functions.items()]
        module = relax.transform.LegalizeOps({each.name: each.legalize for each in mappings})(
            module
        )
        for mapping in mappings:
            if mapping.unfit and not mapping.used:
                raise InputError(
                    f"no kernel for {mapping.name} fits its call with {mapping.unfit[0]}; "
                    "give one whose buffers are those operands, then the result"
                )
        return module if library is None else with_library(module, library)

    return tvm.transform.module_pass(run, opt_level=0, name="tuner.legalize_with")


class _Mapping:
    """The kernels of one operator, during one run of the pass."""

    def __init__(self, name: str, kernels: Sequence[PrimFunc]) -> None:
        self.name, self._kernels = name, kernels
        self.used = False
        self.unfit: list[str] = []

    def legalize(self, builder: Any, call: Any) -> Any:
        operands = [
            each
            for argument in call.args
            for each in (argument.fields if isinstance(argument, relax.Tuple) else [argument])
            if isinstance(each.ty, relax.TensorType)
        ]
        results = list(call.ty.fields) if isinstance(call.ty, relax.TupleType) else [call.ty]
        types = [*(operand.ty for operand in operands), *results]
        for kernel in self._kernels:
            if _fits(kernel, types):
                self.used = True
                function = builder.add_func(kernel, f"{self.name.rpartition('.')[2]}_kernel")
                return relax.call_tir(function, operands, results if len(results) > 1 else call.ty)
        self.unfit.append(", ".join(map(str, types)))
        own = call.op.get_attr("FLegalize")
        return call if own is None else own(builder, call)


def _operator(name: str) -> str:
    full = name if str(name).startswith("relax.") else f"relax.{name}"
    if full not in tvm.ir.Op.list_op_names():
        raise InputError(f"Relax has no operator {name!r}; give one such as relax.nn.conv2d")
    return full


def _kernel(operator: str, given: Any) -> PrimFunc:
    func = kernel_of_prototype(given) if isinstance(given, str) else given
    if not isinstance(func, tirx.PrimFunc):
        raise InputError(
            f"the kernel for {operator} is a {type(given).__name__}; "
            "give a PrimFunc or the prototype of a C function"
        )
    # The VM passes only tensors, so a size that is also a parameter is read from their shapes.
    buffers = [param for param in func.params if ir.is_buffer(param)]
    sizes = {size for buffer in buffers for size in buffer.shape if isinstance(size, tirx.Var)}
    for param in func.params:
        if not ir.is_buffer(param) and param not in sizes:
            raise InputError(
                f"parameter {param.name} of the kernel for {operator} is no buffer and no "
                "buffer's size; bind it with T.match_buffer, or write its value into the kernel"
            )
    return as_opaque_kernel(tirx.PrimFunc(buffers, func.body, func.ret_type, func.attrs))


def _fits(kernel: PrimFunc, types: Sequence[Any]) -> bool:
    if len(kernel.params) != len(types):
        return False
    pairs: list[tuple[Expr, Expr]] = []
    for buffer, ty in zip(kernel.params, types, strict=True):
        shape = getattr(getattr(ty, "shape", None), "values", None)
        if shape is None or len(shape) != len(buffer.shape):
            return False
        if not ty.dtype or str(ty.dtype.dtype) != ir.dtype_of(buffer):
            return False
        pairs += zip(buffer.shape, shape, strict=True)
    sizes: dict[Var, Expr] = {
        own: given.astype(ir.dtype_of(own)) for own, given in pairs if isinstance(own, tirx.Var)
    }
    analyzer = tvm.sym.Analyzer()
    return all(
        analyzer.can_prove_equal(ir.substitute(own, sizes), given.astype(ir.dtype_of(own)))
        for own, given in pairs
    )
