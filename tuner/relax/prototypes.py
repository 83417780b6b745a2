"""From the prototype of a C function to a PrimFunc that calls it."""

import re
from dataclasses import dataclass

from tvm import tirx

from search_spaces.ir import Expr, PrimFunc, Var
from tuner.errors import InputError

_EXAMPLE = "void scale(float out[n], const float x[n], int n)"
_INTEGERS = {
    "int": "int32",
    "size_t": "uint64",
    **{f"{u}int{bits}_t": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
}
_TYPES = {"float": "float32", "double": "float64", "_Float16": "float16", **_INTEGERS}
_NAME = r"[A-Za-z_]\w*"
_PROTOTYPE = re.compile(rf"\s*({_NAME})\s+({_NAME})\s*\((.*)\)\s*;?\s*", re.DOTALL | re.ASCII)
_PARAMETER = re.compile(
    rf"\s*(const\s+)?({_NAME})\s+({_NAME})\s*((?:\[\s*(?:{_NAME}|[1-9]\d*)\s*\]\s*)*)", re.ASCII
)


@dataclass(frozen=True)
class _Parameter:
    """One parameter of a C function's prototype."""

    name: str
    dtype: str
    dims: tuple[str, ...]
    is_const: bool


def function_name(prototype: str) -> str:
    return _parts(prototype)[1]


def kernel_of_prototype(prototype: str) -> PrimFunc:
    """`const` arrays are the inputs and the others the results. An integer passes a size."""
    returned, name, listed = _parts(prototype)
    parameters = [_parameter(name, text) for text in listed.split(",")]
    if len({each.name for each in parameters}) < len(parameters):
        raise InputError(f"two parameters of {name} have one name; rename one")
    arrays = sorted((each for each in parameters if each.dims), key=lambda each: not each.is_const)
    if all(each.is_const for each in arrays):
        raise InputError(f"{name} has no result; give it an array that is not const")
    sizes = {d: tirx.Var(d, "int64") for each in arrays for d in each.dims if not d.isdigit()}
    buffers = {each.name: _buffer(each, sizes) for each in arrays}
    arguments: list[Expr] = []
    for each in parameters:
        if each.dims:
            arguments.append(buffers[each.name].access_ptr("r" if each.is_const else "w"))
        elif each.name in sizes and each.dtype in _INTEGERS.values():
            arguments.append(sizes[each.name].astype(each.dtype))
        else:
            raise InputError(
                f"parameter {each.name} of {name} is not the size of an array; "
                "use it as one, or write a PrimFunc that passes its value"
            )
    call = tirx.call_extern(_TYPES.get(returned, returned), name, *arguments)
    return tirx.PrimFunc(list(buffers.values()), tirx.Evaluate(call)).with_attr("s_tir", True)


def _parts(prototype: str) -> tuple[str, str, str]:
    match = _PROTOTYPE.fullmatch(prototype)
    if not match or match[1] not in (*_TYPES, "void"):
        raise InputError(f"{prototype!r} is not a C prototype; write one such as {_EXAMPLE!r}")
    return match[1], match[2], match[3]


def _parameter(function: str, text: str) -> _Parameter:
    match = _PARAMETER.fullmatch(text)
    if not match:
        raise InputError(
            f"cannot read the parameter {' '.join(text.split())!r} of {function}; "
            "write a pointer as an array with its sizes, such as const float a[m][k]"
        )
    if match[2] not in _TYPES:
        raise InputError(f"{function} uses the type {match[2]}; use one of {', '.join(_TYPES)}")
    return _Parameter(
        match[3], _TYPES[match[2]], tuple(re.findall(r"\w+", match[4])), bool(match[1])
    )


def _buffer(array: _Parameter, sizes: dict[str, Var]) -> Var:
    shape = [sizes[d] if d in sizes else tirx.IntImm("int64", int(d)) for d in array.dims]
    return tirx.decl_buffer(shape, array.dtype, array.name)
