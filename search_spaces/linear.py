"""An index expression as a sum of terms with whole coefficients."""

from collections.abc import Iterable
from dataclasses import dataclass

import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, Var


@dataclass(frozen=True, eq=False)
class Linear:
    """An index expression, as a constant plus terms with integer coefficients.

    Each term is a variable, or a subexpression that is not linear, such as `k // 4`.
    """

    terms: tuple[tuple[Expr, int], ...] = ()
    constant: int = 0

    @classmethod
    def of(cls, expr: Expr) -> "Linear":
        if isinstance(expr, tirx.IntImm):
            return cls(constant=int(expr))
        if isinstance(expr, tirx.Add):
            return cls.of(expr.a) + cls.of(expr.b)
        if isinstance(expr, tirx.Sub):
            return cls.of(expr.a) + cls.of(expr.b) * -1
        if isinstance(expr, tirx.Mul):
            for factor, other in ((expr.a, expr.b), (expr.b, expr.a)):
                if isinstance(factor, tirx.IntImm):
                    return cls.of(other) * int(factor)
        return cls(((expr, 1),))

    @classmethod
    def offset_in(cls, buffer: Buffer, indices: Iterable[Expr]) -> "Linear":
        """The position of an element in row-major order."""
        offset = cls()
        for index, extent in zip(indices, ir.shape_of(buffer), strict=True):
            offset = offset * extent + cls.of(index)
        return offset

    def __add__(self, other: "Linear") -> "Linear":
        shared = [(term, factor + other.coefficient(term)) for term, factor in self.terms]
        new = [(term, factor) for term, factor in other.terms if not self.coefficient(term)]
        terms = tuple((term, factor) for term, factor in shared + new if factor)
        return Linear(terms, self.constant + other.constant)

    def __mul__(self, scale: int) -> "Linear":
        terms = tuple((term, factor * scale) for term, factor in self.terms if scale)
        return Linear(terms, self.constant * scale)

    def coefficient(self, term: Expr) -> int:
        return next((factor for ours, factor in self.terms if _same(ours, term)), 0)

    def stride(self, var: Var) -> int | None:
        """The step that one step of `var` makes, or None if it is not always the same."""
        others = [term for term, _ in self.terms if not isinstance(term, tirx.Var)]
        return None if others and var in ir.variables_in(others) else self.coefficient(var)

    def has_terms_of(self, other: "Linear") -> bool:
        return not (self + other * -1).terms

    def expression(self, dtype: str) -> Expr:
        total = tirx.const(self.constant, dtype)
        for term, factor in self.terms:
            total = total + term * tirx.const(factor, dtype)
        return total


def _same(left: Expr, right: Expr) -> bool:
    if isinstance(left, tirx.Var):
        return bool(left.same_as(right))
    return bool(tvm_ffi.structural_equal(left, right))
