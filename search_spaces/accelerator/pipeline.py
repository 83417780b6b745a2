"""Writes a nest as one loop of steps, in which the three queues work on different steps.

    for step in -1 .. steps:
        loads into single buffers     for this step
        fences                        on all that earlier steps issued, and so on nothing below
        loads into double buffers     for the next step
        stores from double buffers    for the previous step
        instructions                  for this step
        stores from single buffers    for this step

A leaf further out in the chain runs only at the steps that begin, or end, its loops.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

from search_spaces import ir
from search_spaces.accelerator.boxes import FusedLoop, plan_boxes
from search_spaces.accelerator.c_expressions import c_literal, c_type
from search_spaces.accelerator.c_writer import CWriter
from search_spaces.accelerator.description import Description, Direction
from search_spaces.accelerator.nests import Box, ChipNest, Leaf
from search_spaces.errors import Rejected
from search_spaces.linear import Linear

LOAD, COMPUTE, STORE, HOST = (f"TUNER_{name}" for name in ("LOAD", "COMPUTE", "STORE", "HOST"))


class Pipeline:
    """The writer of one nest as a software pipeline in C.

    `used` collects the DMA functions that it needs helpers for.
    """

    def __init__(
        self, description: Description, nest: ChipNest, out: CWriter, used: set[str]
    ) -> None:
        self._description, self._nest, self._out, self._used = description, nest, out, used
        self._text = out.expressions
        self._step = self._text.new_name("step")
        self._steps = self._period(0)

    def write(self) -> None:
        out, leaves = self._out, self._nest.leaves
        for array in dict.fromkeys(leaf.array for leaf in leaves if leaf.array is not None):
            size = math.prod(ir.shape_of(array)) * ir.bytes_per_element(ir.dtype_of(array))
            out.line(f"SIM_ARRAY({self._text.of(array)}, {size});")
        loads, ahead, stores, behind = (
            [leaf for leaf in leaves if (leaf.kind, leaf.doubled) == (kind, doubled)]
            for kind in ("load", "store")
            for doubled in (False, True)
        )
        work = [leaf for leaf in leaves if leaf.kind in ("clear", "compute")]
        step, first, end = self._step, -bool(ahead), self._steps + bool(behind)
        with out.block(f"for (int {step} = {first}; {step} < {end}; ++{step})"):
            self._waits([(LOAD, COMPUTE, self._any_due(loads, 0))])
            self._run(loads, 0)
            # A buffer of results is taken anew at the step after the one that it is stored for.
            reused = " || ".join(self._due(leaf.depth, False, 0) for leaf in stores + behind)
            self._waits(
                [
                    (COMPUTE, LOAD, self._due(len(self._nest.chain), False, 0)),
                    (COMPUTE, STORE, reused),
                    (LOAD, COMPUTE, self._any_due(ahead, 1)),
                    (STORE, COMPUTE, self._any_due(behind, -1)),
                ]
            )
            self._run(ahead, 1)
            self._run(behind, -1)
            self._run(work, 0)
            self._waits([(STORE, COMPUTE, self._any_due(stores, 0))])
            self._run(stores, 0)
        self._waits([(HOST, STORE, "1")])

    def _period(self, depth: int) -> int:
        return math.prod(list(self._nest.chain.values())[depth:])

    def _at(self, shift: int) -> str:
        return f"({self._step} {'+' if shift > 0 else '-'} 1)" if shift else self._step

    def _due(self, depth: int, late: bool, shift: int) -> str:
        at, period = self._at(shift), self._period(depth)
        phase = period - 1 if late else 0
        if period == self._steps:
            return f"({self._step} == {phase - shift})"
        tests = [f"{self._step} >= {-shift}", f"{self._step} < {self._steps - shift}"]
        return f"({' && '.join(tests + [f'{at} % {period} == {phase}'] * (period > 1))})"

    def _any_due(self, leaves: Sequence[Leaf], shift: int) -> str:
        return " || ".join(dict.fromkeys(self._due(e.depth, e.late, shift) for e in leaves))

    def _waits(self, waits: Sequence[tuple[str, str, str]]) -> None:
        """Each has a waiter, a signaller and a condition, which is empty for never."""
        fence = self._description.fence
        assert fence is not None
        waits = [wait for wait in waits if wait[2]]
        if waits and not fence.takes("waiter"):
            waits = [("", "", " || ".join(dict.fromkeys(wait[2] for wait in waits)))]
        for waiter, signaller, condition in waits:
            with self._when(condition):
                self._out.call(fence, {"waiter": waiter, "signaller": signaller})

    @contextlib.contextmanager
    def _when(self, condition: str) -> Iterator[None]:
        head = f"if ({condition})" if "||" in condition else f"if {condition}"
        with contextlib.nullcontext() if condition == "1" else self._out.block(head):
            yield

    def _run(self, leaves: Sequence[Leaf], shift: int) -> None:
        at = self._at(shift)
        for depth, (var, extent) in enumerate(self._nest.chain.items(), start=1):
            index = f"{_quotient(at, self._period(depth))} % {extent}"
            self._text.define(var, f"({index})" if extent > 1 else "0")
        for leaf in leaves:
            if leaf.kind == "clear" and self._overwritten(leaf.boxes[0]):
                continue
            with self._when(self._due(leaf.depth, leaf.late, shift)):
                write = {"compute": self._compute, "clear": self._clear}.get(leaf.kind, self._copy)
                write(leaf, at)

    def _address(self, box: Box, offset: Linear, at: str) -> str:
        buffer = self._nest.buffers[box.buffer]
        place = buffer.placement
        text = self._text.linear(offset * buffer.element_bytes + Linear(constant=place.start))
        if place.slots == 1:
            return text
        slot = f"{_quotient(at, self._period(len(buffer.outer)))} % 2 * {place.slot_bytes}"
        return slot if text == "0" else f"{slot} + {text}"

    def _writer_of(self, box: Box) -> Leaf:
        for leaf in self._nest.leaves:
            if leaf.instruction and leaf.boxes[0].buffer.same_as(box.buffer):
                return leaf
        raise Rejected(f"buffer {box.buffer.name} is cleared, but no instruction adds to it")

    def _overwritten(self, box: Box) -> bool:
        instruction = self._writer_of(box).instruction
        return instruction is not None and instruction.takes("accumulate")

    def _compute(self, leaf: Leaf, at: str) -> None:
        assert leaf.instruction is not None
        buffers = [self._nest.buffers[box.buffer] for box in leaf.boxes]
        offsets = [each.offset(box) for each, box in zip(buffers, leaf.boxes, strict=True)]
        inside = [*list(self._nest.chain)[len(buffers[0].outer) : leaf.depth], *leaf.loops]
        summed = Linear(tuple((var, 1) for var in inside if offsets[0].stride(var) == 0))
        with self._out.loops(leaf.loops):
            operands = [
                (self._address(box, offset, at), buffer.shape)
                for box, offset, buffer in zip(leaf.boxes, offsets, buffers, strict=True)
            ]
            self._out.instruction(
                leaf.instruction, leaf.rows, operands, f"{self._text.linear(summed)} > 0"
            )

    def _clear(self, leaf: Leaf, at: str) -> None:
        (box,) = leaf.boxes
        buffer, instruction = self._nest.buffers[box.buffer], self._writer_of(box).instruction
        fill = instruction and self._description.fill_for(instruction)
        if fill is None or leaf.depth != len(buffer.outer):
            raise Rejected("sums must be cleared all at once, where their buffer is placed")
        (height, width), row = fill.shape, self._text.new_name("row")
        rows = -(-math.prod(buffer.shape) // width)
        address = f"{self._address(box, Linear(), at)} + {row} * {width * buffer.element_bytes}"
        values = {
            "out": address,
            "rows": f"{rows} - {row} < {height} ? {rows} - {row} : {height}",
            "columns": width,
            "out_stride": width,
            "out_stride_bytes": width * buffer.element_bytes,
        }
        with self._out.block(f"for (int {row} = 0; {row} < {rows}; {row} += {height})"):
            self._out.call(fill, values)

    def _copy(self, leaf: Leaf, at: str) -> None:
        (box,), text, dma = leaf.boxes, self._text, self._description.dma
        assert dma is not None
        buffer = self._nest.buffers[box.buffer]
        direction: Direction = "load" if leaf.kind == "load" else "store"
        calls = dma.serving(direction, buffer.role)
        if len(calls) != 1 or buffer.element_bytes not in self._description.element_sizes(
            [buffer.role]
        ):
            raise Rejected(f"no DMA call can {direction} this dtype as an {buffer.role}")
        self._used.add(calls[0].function)
        plan = plan_boxes(leaf, buffer.offset(box), self._nest.chain, calls[0])
        dtype, fill, name = ir.dtype_of(box.buffer), "0", text.new_name("box")
        if plan.bounds and leaf.kind == "load":
            fill = text.new_name("padding")
            values = ", ".join(
                [c_literal(leaf.fill, dtype)] * (plan.columns.extent if leaf.fill else 1)
            )
            self._out.line(
                f"static const {c_type(dtype)} {fill}[{plan.columns.extent}] = {{{values}}};"
            )
            self._out.line(f"SIM_ARRAY({fill}, sizeof {fill});")
        with self._out.loops(plan.outer):
            fields = {
                "memory": self._description.memory_of(buffer.role).id,
                "size": buffer.element_bytes,
                "chip": self._address(box, plan.chip, at),
                "chip_stride": plan.rows.chip,
                "array": text.of(leaf.array),
                "offset": text.linear(plan.memory),
                "row_stride": plan.rows.memory,
                "column_stride": plan.columns.memory,
                "rows": plan.rows.extent,
                "columns": plan.columns.extent,
            }
            listed = ", ".join(f".{field} = {value}" for field, value in fields.items())
            self._out.line(f"tuner_box {name} = {{{listed}}};")
            for number, bound in enumerate(plan.bounds):
                self._clip(name, text.linear(bound), plan.rows, plan.columns, number)
            extra = f", {fill}, {int(leaf.fill == 0)}" if leaf.kind == "load" else ""
            self._out.line(f"tuner_{direction}_{calls[0].function}({name}{extra});")

    def _clip(self, box: str, slack: str, rows: FusedLoop, columns: FusedLoop, number: int) -> None:
        sides = ("top", "bottom", "rows") if rows.bounds[number] else ("left", "right", "columns")
        step = rows.bounds[number] or columns.bounds[number]
        before, after, extent = (f"{box}.{side}" for side in sides)
        self._used.add("tuner_clip")
        self._out.line(f"tuner_clip({slack}, {step}, {extent}, &{before}, &{after});")


def _quotient(text: str, divisor: int) -> str:
    return text if divisor == 1 else f"{text} / {divisor}"
