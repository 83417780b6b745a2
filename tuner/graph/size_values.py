"""Works out small integer tensors that hold sizes, such as a shape and what a model makes of it.

Their elements are ranged sizes in NumPy arrays of objects. So a reader learns that a reshape is to
`(batch, seq, 12, 32)`, however the model has put that together.
"""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from search_spaces import ir
from search_spaces.ir import Buffer
from search_spaces.sizes import NeedsOneSize, bounds_of, is_ranged, larger, smaller
from search_spaces.stages import Stage
from tuner.graph.evaluator import Evaluator, NotEvaluable
from tuner.graph.integer.scales import Array
from tuner.graph.operator_graph import OperatorNode
from tuner.graph.operators.base import Lowering
from tuner.graph.stage_graph import StageGraph

#: No shape has more elements than this, and each is worked out on its own.
MOST_SIZES = 64


def _is_equal(a: int, b: int) -> bool:
    least, most = bounds_of(a - b)
    if least <= 0 <= most and a != b:
        raise NeedsOneSize(a - b)
    return a == b


def _towards_zero(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _towards_zero,
    "Mod": lambda a, b: a - _towards_zero(a, b) * b,
    "FloorDiv": operator.floordiv,
    "FloorMod": operator.mod,
    "Min": smaller,
    "Max": larger,
    "EQ": _is_equal,
    "NE": lambda a, b: not _is_equal(a, b),
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
    "And": lambda a, b: a and b,
    "Or": lambda a, b: a or b,
    "Not": operator.not_,
    **dict.fromkeys(("Select", "if_then_else"), lambda test, a, b: a if test else b),
}
_REDUCERS = {"sum": "Add", "product": "Mul", "max": "Max", "min": "Min"}


def evaluate_sizes(node: OperatorNode, arrays: Sequence[Array]) -> list[Array] | None:
    """The node's results, as arrays of objects. None if they are not whole numbers or formulas.

    A comparison that depends on the size, for one, is left for the kernels to make.
    """
    lowering = Lowering()
    network, pairs = lowering.network, zip(node.operands, arrays, strict=True)
    tensors = [
        network.input("sizes", x.shape, ir.dtype_of(like))
        if x.dtype == object
        else network.constant(x)
        for like, x in pairs
    ]
    flow = network.finish([("", result) for result in node.lower(lowering, tensors)])
    evaluator = _SizeEvaluator(flow, dict(zip(tensors, arrays, strict=True)))
    try:
        for stage in flow.nodes:
            if not isinstance(stage, Stage):
                return None
            evaluator.fill(stage)
    except (NotEvaluable, NeedsOneSize, ZeroDivisionError):
        return None
    return [evaluator.array(result).astype(object) for _, result in flow.outputs]


class _SizeEvaluator(Evaluator[Any]):
    """An evaluator of one element at a time, whose values are ints, truth values or sizes."""

    def __init__(self, flow: StageGraph, given: Mapping[Buffer, Array]) -> None:
        self._flow, self._arrays = flow, {**flow.data, **given}

    def array(self, buffer: Buffer) -> Array:
        return self._arrays[self._flow.storage(buffer)].reshape(ir.shape_of(buffer))

    def fill(self, stage: Stage) -> None:
        result = np.empty(ir.shape_of(stage.buffer), object)
        variables = [axis.var for axis in (*stage.spatial_axes, *stage.reducing_axes)]
        for at in np.ndindex(result.shape):
            steps = np.ndindex(*(axis.extent for axis in stage.reducing_axes))
            terms = [
                self.visit(stage.value, dict(zip(variables, at + k, strict=True))) for k in steps
            ]
            result[at] = terms[0]
            for term in terms[1:]:
                result[at] = _FUNCTIONS[_REDUCERS[str(stage.reducer)]](result[at], term)
        self._arrays[stage.buffer] = result

    def literal(self, number: float, dtype: str) -> Any:
        return self.cast(number, dtype, dtype)

    def load(self, buffer: Buffer, indices: list[Any], dtype: str) -> Any:
        array = self.array(buffer)
        at = (min(max(int(i), 0), n - 1) for i, n in zip(indices, array.shape, strict=True))
        return self.cast(array.item(*at), dtype, dtype)

    def cast(self, operand: Any, source: str, dtype: str) -> Any:
        if dtype == "bool":
            return not _is_equal(operand, 0)
        if dtype not in ("int32", "int64"):
            raise NotEvaluable(dtype)
        return operand if is_ranged(operand) else int(operand)

    def apply(self, name: str, operands: list[Any], dtype: str) -> Any:
        if name not in _FUNCTIONS:
            raise NotEvaluable(name)
        return _FUNCTIONS[name](*operands)
