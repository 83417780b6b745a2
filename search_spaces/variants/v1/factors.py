"""The test for a sum of products, as the frozen variants apply it."""

import tvm
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Expr
from search_spaces.stages import Stage


def bare_factors(stage: Stage) -> list[Expr]:
    """The two loads whose products the stage sums, each perhaps cast. Otherwise it is empty."""
    product = _uncast(stage.value)
    if stage.reducer != "sum" or not isinstance(product, tirx.Mul):
        return []
    sides = [_uncast(product.a), _uncast(product.b)]
    are_loads = all(isinstance(side, tvm.ir.TensorLoad) for side in sides)
    return sides if are_loads and len(ir.loads_in(product)) == 2 else []


def _uncast(expr: Expr) -> Expr:
    return _uncast(expr.value) if isinstance(expr, tirx.Cast) else expr
