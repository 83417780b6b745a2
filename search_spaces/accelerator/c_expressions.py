"""TIR's scalar expressions as C99 that means the same: integers wrap, and floors round down."""

import math
import re
from collections.abc import Collection, Sequence
from typing import Any

import tvm
from tvm import tirx

from search_spaces import ir
from search_spaces.errors import Rejected
from search_spaces.ir import Buffer, Expr, Var
from search_spaces.linear import Linear

_TYPES = {
    f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_TYPES |= {"bool": "uint8_t", "float32": "float", "float64": "double"}
_ARITHMETIC = {"Add": "+", "Sub": "-", "Mul": "*", "Div": "/", "Mod": "%"}
_BITS = {"BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^"}
_TESTS = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_LOGIC = {"And": "&&", "Or": "||"}
_MATH = """fabs floor ceil trunc copysign fmod fma pow erf exp exp2 log log2 log10 log1p sqrt hypot
sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh nearbyint nextafter ldexp"""
#: Functions of templates/helpers.c.jinja.
_HELPERS = {"sigmoid", "rsqrt", "exp10", "popcount", "clz"}


def c_type(dtype: str) -> str:
    if dtype not in _TYPES:
        raise Rejected(f"C99 has no type for the dtype {dtype}")
    return _TYPES[dtype]


def c_literal(value: float, dtype: str) -> str:
    if "float" in dtype:
        if not math.isfinite(value):
            return "NAN" if math.isnan(value) else f"({'-' * (value < 0)}INFINITY)"
        text = f"{value:.9e}f" if c_type(dtype) == "float" else f"{value:.17e}"
        text = re.sub(r"0+e", "0e", text).replace("e+00", "")
    elif value in (-(2**31), -(2**63)):
        return f"INT{abs(int(value)).bit_length()}_MIN"
    else:
        text = f"{int(value)}{'u' * (dtype in ('uint32', 'uint64'))}"
    return f"({text})" if text.startswith("-") else text


class Expressions:
    """The printer of scalar expressions as C, which also names the variables.

    It notes in `helpers` the operation and dtype of each helper function that it calls.
    """

    def __init__(self, taken: Collection[str], helpers: set[tuple[str, str]]) -> None:
        self._taken, self._helpers = set(taken), helpers
        self._names: dict[Var, str] = {}
        self._counts: dict[str, int] = {}

    def new_name(self, stem: str) -> str:
        """No name in the IR reaches the C, and none hides a function of the driver."""
        number = self._counts[stem] = self._counts.get(stem, -1) + 1
        name = f"{stem}_{number}"
        return self.new_name(stem) if name in self._taken else name

    def declare(self, var: Var, stem: str) -> str:
        self._names[var] = self.new_name(stem)
        return self._names[var]

    def define(self, var: Var, text: str) -> None:
        """From now on the variable is written as this operand."""
        self._names[var] = text

    def bare(self, condition: Expr) -> str:
        """Without the outer brackets, in which a compiler may suspect a slip."""
        is_bracketed = type(condition).__name__ in (*_TESTS, *_LOGIC)
        text = self.of(condition)
        return text[1:-1] if is_bracketed and text.startswith("(") else text

    def element(self, buffer: Buffer, indices: Sequence[Expr]) -> str:
        return f"{self.of(buffer)}[{self.linear(flat_offset(buffer, indices))}]"

    def linear(self, form: Linear) -> str:
        parts = [(factor, self.of(term)) for term, factor in form.terms]
        parts = [part for part in parts if part[1] != "0"]
        parts += [(form.constant, "")] * bool(form.constant or not parts)
        text = ""
        for factor, term in parts:
            size = str(abs(factor))
            product = term if size == "1" and term else " * ".join(filter(None, (term, size)))
            text += f" {'-' if factor < 0 else '+'} {product}"
        return text[3:] if text[1] == "+" else f"0{text}"

    def of(self, expr: Expr) -> str:
        if isinstance(expr, tirx.Var):
            if expr not in self._names:
                raise Rejected(f"the host cannot reach {expr.name}: it is on chip, or has no value")
            return self._names[expr]
        if isinstance(expr, tvm.ir.TensorLoad):
            return self.element(expr.source, expr.indices)
        kind, dtype = type(expr).__name__, ir.dtype_of(expr)
        c_type(dtype)
        if kind in ("IntImm", "FloatImm"):
            return c_literal(expr.value, dtype)
        if kind == "Cast":
            value = self.of(expr.value)
            if ir.dtype_of(expr.value) == "int64" and dtype == "int32" and value.startswith("i_"):
                return value  # loop counters are int
            return (
                self._helper("ne", ir.dtype_of(expr.value), value, "0")
                if dtype == "bool"
                else f"({c_type(dtype)}){value}"
            )
        if kind == "Select":
            return self._choice(expr.condition, expr.true_value, expr.false_value)
        if kind in ("Not", "BitwiseNot"):
            return (
                f"(!{self.of(expr.a)})"
                if dtype == "bool"
                else f"({c_type(dtype)})~{self.of(expr.a)}"
            )
        if kind == "Let":
            return self.of(ir.substitute(expr.body, {expr.var: expr.value}))
        if kind == "Call":
            return self._call(expr, dtype)
        if not hasattr(expr, "b"):
            raise Rejected(f"the host's C has no form for {kind}")
        return self._binary(kind, dtype, expr)

    def _binary(self, kind: str, dtype: str, expr: Any) -> str:
        a, b = self.of(expr.a), self.of(expr.b)
        if kind in _LOGIC:
            return f"({a} {_LOGIC[kind]} {b})"
        # Only data can overflow, and only its comparisons can be so plain that a compiler warns.
        is_index = dtype in ("int32", "bool") and not re.search(r"\[|value_|_t\)", a + b)
        if kind in _TESTS:
            compared = ir.dtype_of(expr.a)
            if a != b and ((compared in ("int32", "int64") and is_index) or "float" in compared):
                return f"({a} {_TESTS[kind]} {b})"
            return self._helper(kind.lower(), compared, a, b)
        if kind in _BITS:
            return f"({c_type(dtype)})({a} {_BITS[kind]} {b})"
        if kind in ("Add", "Sub", "Mul") and (is_index or "float" in dtype):
            return f"({a} {_ARITHMETIC[kind]} {b})"
        if kind == "Div" and "float" in dtype:
            return f"({a} / {b})"
        if kind in (*_ARITHMETIC, "FloorDiv", "FloorMod", "Min", "Max", "LShift", "RShift"):
            return self._helper(kind.lower(), dtype, a, b)
        raise Rejected(f"the host's C has no form for {kind}")

    def _call(self, call: Any, dtype: str) -> str:
        name = ir.call_name(call)
        if name == "if_then_else":
            return self._choice(*call.args)
        name = {"round": "nearbyint"}.get(name or "", name)
        tests = ("isnan", "isinf", "isfinite")
        if name not in (*_MATH.split(), *_HELPERS, *tests, "likely"):
            raise Rejected(f"the host's C has no form for {name or call.op}")
        args = [self.of(arg) for arg in call.args]
        if name == "likely":
            return args[0]
        if name in _HELPERS:
            return self._helper(name, ir.dtype_of(call.args[0]), *args)
        self._helpers.add(("math", ""))
        if name in tests:
            return f"({name}({args[0]}) != 0)"
        return f"{name}{'f' * (dtype == 'float32')}({', '.join(args)})"

    def _choice(self, condition: Expr, then: Expr, otherwise: Expr) -> str:
        cast = f"({c_type(ir.dtype_of(then))})"
        return f"({self.of(condition)} ? {cast}{self.of(then)} : {cast}{self.of(otherwise)})"

    def _helper(self, operation: str, dtype: str, *args: str) -> str:
        self._helpers.add((operation, dtype))
        return f"tuner_{operation}_{dtype}({', '.join(args)})"


def flat_offset(buffer: Buffer, indices: Sequence[Expr]) -> Linear:
    """The row-major position, in which `i // n * n + i % n` is `i` again."""
    offset = Linear.offset_in(buffer, indices)
    while True:
        for term, factor in offset.terms:
            if isinstance(term, tirx.FloorMod) and isinstance(term.b, tirx.IntImm):
                quotient = tirx.FloorDiv(term.a, term.b)
                if offset.coefficient(quotient) == factor * int(term.b):
                    parts = Linear(((term, 1), (quotient, int(term.b))))
                    offset += (Linear.of(term.a) + parts * -1) * factor
                    break
        else:
            return offset
