"""The operators for everything that has none of its own: formulas and whole functions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, PrimFunc, Var
from search_spaces.ranges.tasks import formula_at, function_at
from search_spaces.sizes import size_at
from search_spaces.stages import Stage, new_stage
from tuner.graph import basics
from tuner.graph.operators.base import Lowering, Operator
from tuner.graph.shapes import (
    ValueType,
    broadcast,
)


@dataclass(frozen=True, eq=False)
class Elementwise(Operator):
    """A formula of one element of each operand, for which `elements` stand. Operands broadcast.

    `as_relax` is that of `basics.pointwise`.
    """

    name: str
    elements: tuple[Var, ...]
    value: Expr
    as_relax: bool = False

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        return ValueType(broadcast(*(x.shape for x in operands)), ir.dtype_of(self.value))

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        def formula(*loads: Expr) -> Expr:
            return ir.substitute(self.value, dict(zip(self.elements, loads, strict=True)))

        return basics.pointwise(
            lowering.network, self.name, formula, *operands, as_relax=self.as_relax
        )


@dataclass(frozen=True, eq=False)
class Clip(Operator):
    """An activation that keeps values from `low` to `high`."""

    low: float
    high: float

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        return operands[0]

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        return basics.clamp(lowering.network, operands[0], self.low, self.high)


@dataclass(frozen=True, eq=False)
class Formula(Operator):
    """Any one stage. The operands take the places of its sources, in order."""

    stage: Stage

    def infer(self, operands: Sequence[ValueType]) -> ValueType:
        return ValueType(ir.shape_of(self.stage.buffer), ir.dtype_of(self.stage.buffer))

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> Buffer:
        stage = self.stage
        value = ir.substitute(stage.value, dict(zip(stage.sources, operands, strict=True)))
        axes = [replace(axis, extent=size_at(axis.extent, lowering.sizes)) for axis in stage.axes]
        value = formula_at(value, lowering.sizes) if lowering.sizes else value
        return lowering.network.add(new_stage(stage.name, axes, value, stage.reducer, stage.init))


@dataclass(frozen=True, eq=False)
class OpaqueFunction(Operator):
    """A function that stays as it is written. Its parameters after the operands are its results."""

    func: PrimFunc

    def infer(self, operands: Sequence[ValueType]) -> list[ValueType]:
        written = list(self.func.params)[len(operands) :]
        return [ValueType(ir.shape_of(param), ir.dtype_of(param)) for param in written]

    def lower(self, lowering: Lowering, operands: Sequence[Buffer]) -> list[Buffer]:
        return lowering.network.call(function_at(self.func, lowering.sizes), operands)
