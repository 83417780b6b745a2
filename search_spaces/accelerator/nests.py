"""Reads scheduled loop nests that use on-chip memory, and gives their buffers sizes and addresses.

They must form one chain of loops. Along it hang leaves: plain nests that each copy a box, clear a
buffer or repeat an instruction. A buffer holds only what one pass through its place touches.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, cast

import tvm
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.accelerator.c_expressions import flat_offset
from search_spaces.accelerator.calls import Instruction
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.fields import Role
from search_spaces.accelerator.memory import Allocation, Request, cleared_elements, plan_memory
from search_spaces.errors import Rejected
from search_spaces.ir import Buffer, Expr, Var
from search_spaces.linear import Linear
from search_spaces.variants.v1.tile_problem import bounds_in

#: The annotation of a copy whose on-chip buffer has two halves, used alternately.
DOUBLE_BUFFER = "double_buffer"
_ROLES = ("input", "weight", "output")


@dataclass(frozen=True, eq=False)
class Box:
    """A rectangular part of a buffer: `sizes` elements along each dimension, from `starts`."""

    buffer: Buffer
    starts: Sequence[Linear]
    sizes: Sequence[int]


@dataclass(frozen=True, eq=False)
class Leaf:
    """A plain loop nest that copies a box, clears a buffer or repeats an instruction.

    It runs inside `depth` loops of the chain, and before the rest of the chain unless it is `late`.
    `boxes` are on chip. A copy also has `array` and `offset` in main memory, which exist where
    every one of `bounds` is 0 or more.
    """

    kind: Literal["load", "store", "clear", "compute"]
    depth: int
    late: bool
    loops: Mapping[Var, int]
    boxes: Sequence[Box]
    doubled: bool = False
    instruction: Instruction | None = None
    rows: int = 0
    array: Buffer = None
    offset: Linear = field(default_factory=Linear)
    bounds: Sequence[Linear] = ()
    fill: float = 0


@dataclass(frozen=True, eq=False)
class ChipBuffer:
    """A buffer in on-chip memory, which is filled anew at each pass through the `outer` loops."""

    role: Role
    outer: Sequence[Var]
    shape: Sequence[int]
    element_bytes: int
    placement: Allocation

    def offset(self, box: Box) -> Linear:
        total = Linear()
        for start, extent in zip(box.starts, self.shape, strict=True):
            total = total * extent + _without(start, self.outer)
        return total


@dataclass(frozen=True, eq=False)
class ChipNest:
    """A scheduled loop nest on the accelerator: its chain of loops, its leaves and its buffers."""

    chain: Mapping[Var, int]
    leaves: Sequence[Leaf]
    buffers: Mapping[Buffer, ChipBuffer]


def role_of(buffer: Buffer) -> Role | None:
    role = str(buffer.scope()).removeprefix("local.")
    return cast(Role, role) if role in _ROLES else None


def called_instruction(description: Description, block: Any) -> Instruction | None:
    """The instruction that `tensorize` has put in this block."""
    call: Any = (
        getattr(block.body, "value", None) if isinstance(block.body, tirx.Evaluate) else None
    )
    if not block.match_buffers or ir.call_name(call) != "call_extern":
        return None
    name = call.args[0].value
    return next((each for each in description.instruction if each.function == name), None)


def read_nest(description: Description, statements: Sequence[Any]) -> ChipNest:
    """Raises Rejected for a form that the accelerator cannot run."""
    chain: dict[Var, int] = {}
    leaves: list[Leaf] = []

    def visit(level: Sequence[Any]) -> None:
        depth, late = len(chain), False
        for statement in level:
            if len(ir.collect(statement, s_tir.SBlock)) == 1:
                leaves.append(_leaf(description, statement, depth, late))
            elif late or not isinstance(statement, tirx.For):
                raise Rejected("the loops that use on-chip memory do not lie one inside another")
            else:
                chain[statement.loop_var], late = _extent(statement), True
                visit(ir.statements_of(statement.body))

    visit(statements)
    return ChipNest(chain, leaves, _buffers(description, chain, leaves))


def _leaf(description: Description, statement: Any, depth: int, late: bool) -> Leaf:
    loops = {}
    while isinstance(statement, tirx.For):
        loops[statement.loop_var], statement = _extent(statement), statement.body
    block, body = statement.block, statement.block.body
    bound = {each.var: at for each, at in zip(block.iter_vars, statement.iter_values, strict=True)}

    def outside(form: Linear) -> Linear:
        total = Linear(constant=form.constant)
        for term, factor in form.terms:
            total += Linear.of(ir.substitute(term, bound)) * factor
        return total

    def element(buffer: Buffer, indices: Sequence[Expr]) -> list[Box]:
        return [Box(buffer, [outside(Linear.of(index)) for index in indices], [1] * len(indices))]

    place: dict[str, Any] = {"depth": depth, "late": late, "loops": loops}
    tests = [statement.predicate]
    if instruction := called_instruction(description, block):
        if bounds_in(statement.predicate) != []:
            raise Rejected(f"{instruction.function} would get part of a tile; pad the block first")
        regions = [match.source for match in block.match_buffers]
        boxes = [
            Box(
                each.source,
                [outside(Linear.of(side.min)) for side in each.region],
                [int(side.extent) for side in each.region],
            )
            for each in regions
        ]
        rows = int(block.match_buffers[1].buffer.shape[0])
        return Leaf("compute", **place, boxes=boxes, instruction=instruction, rows=rows)
    if isinstance(body, tirx.IfThenElse) and body.else_case is None:
        tests, body = [*tests, body.condition], body.then_case
    value: Any = getattr(body, "value", None)
    fill = tirx.const(0)
    if ir.call_name(value) == "if_then_else" and role_of(body.buffer):
        tests, value, fill = [*tests, value.args[0]], value.args[1], value.args[2]
    found = bounds_in(tirx.all(*tests))
    is_plain = isinstance(body, tirx.BufferStore) and hasattr(fill, "value") and found is not None
    if is_plain and role_of(body.buffer) and getattr(value, "value", None) == 0:
        return Leaf("clear", **place, boxes=element(body.buffer, body.indices))
    is_copy = is_plain and isinstance(value, tvm.ir.TensorLoad)
    if not is_copy or bool(role_of(body.buffer)) == bool(role_of(value.source)):
        raise Rejected(
            f"block {block.name_hint} uses on-chip memory, but is no instruction and no plain copy"
        )
    sides = [(body.buffer, body.indices), (value.source, value.indices)]
    on_chip, in_memory = sides if role_of(body.buffer) else sides[::-1]
    return Leaf(
        "load" if role_of(body.buffer) else "store",
        **place,
        boxes=element(*on_chip),
        doubled=DOUBLE_BUFFER in block.annotations,
        array=in_memory[0],
        offset=outside(flat_offset(*in_memory)),
        bounds=[outside(each) for each in found or ()],
        fill=fill.value,
    )


def _buffers(
    description: Description, chain: Mapping[Var, int], leaves: Sequence[Leaf]
) -> dict[Buffer, ChipBuffer]:
    uses: dict[Buffer, list[tuple[Leaf, Box]]] = {}
    for leaf in leaves:
        for box in leaf.boxes:
            uses.setdefault(box.buffer, []).append((leaf, box))
    found, requests = [], []
    for buffer, used in uses.items():
        role = role_of(buffer)
        if role is None or not description.memory:
            raise Rejected(f"buffer {buffer.name} is not in a memory that the instruction reads")
        outer = list(chain)[: min(leaf.depth for leaf, _ in used)]
        ends = [
            [
                _largest(_without(start, outer), {**chain, **leaf.loops}) + size
                for start, size in zip(box.starts, box.sizes, strict=True)
            ]
            for leaf, box in used
        ]
        shape = [max(each) for each in zip(*ends, strict=True)]
        elements, size = math.prod(shape), ir.bytes_per_element(ir.dtype_of(buffer))
        for leaf, box in used:
            if leaf.instruction and box is leaf.boxes[0]:
                elements = cleared_elements(elements, description.fill_for(leaf.instruction))
        requests.append(Request(role, elements, size, 1 + any(leaf.doubled for leaf, _ in used)))
        found.append((role, outer, shape, size))
    placements = plan_memory(description, requests)
    return {
        buffer: ChipBuffer(*facts, placement)
        for buffer, facts, placement in zip(uses, found, placements, strict=True)
    }


def _without(form: Linear, outer: Sequence[Var]) -> Linear:
    dropped = set(outer)
    return Linear(tuple(each for each in form.terms if each[0] not in dropped), form.constant)


def _largest(form: Linear, loops: Mapping[Var, int]) -> int:
    return -least(form * -1, loops)


def least(form: Linear, loops: Mapping[Var, int]) -> int:
    """The smallest value that the form takes inside these loops."""
    total = form.constant
    for term, factor in form.terms:
        low, high = 0, loops.get(term, 0) - 1
        if term not in loops:
            analyzer = tvm.sym.Analyzer()
            for var in ir.variables_in(term):
                analyzer.bind(var, tvm.ir.Range(0, loops[var]))
            bound = analyzer.const_int_bound(term)
            low, high = int(bound.min_value), int(bound.max_value)
        total += min(low * factor, high * factor)
    return total


def _extent(loop: Any) -> int:
    if not isinstance(loop.extent, tirx.IntImm) or getattr(loop.min, "value", None) != 0:
        raise Rejected("a loop that uses on-chip memory does not run from 0 to a fixed number")
    return int(loop.extent)
