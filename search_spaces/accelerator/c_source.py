"""The lowering: scheduled functions as C99 that calls the driver. Tuning and export share it."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.accelerator.c_expressions import Expressions, c_type
from search_spaces.accelerator.c_writer import CWriter
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.fields import round_up
from search_spaces.accelerator.host_work import fixed_work, is_fixed
from search_spaces.accelerator.layers.printing import write_layers
from search_spaces.accelerator.layers.rewrite import is_chip_block
from search_spaces.accelerator.nests import called_instruction, read_nest, role_of
from search_spaces.accelerator.pipeline import Pipeline
from search_spaces.accelerator.rows import RowChip
from search_spaces.accelerator.templating import render
from search_spaces.errors import Rejected
from search_spaces.ir import Buffer, PrimFunc

_ALIGNMENT = 64
_MOST_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class CSource:
    """The C code of scheduled functions.

    `text` includes driver.h, and defines `static void tuner_NAME(...)` for each function. They take
    a pointer for each of their `parameters`, whose C types are given, and share `scratch_bytes` of
    static memory.
    """

    text: str
    parameters: Mapping[str, Sequence[str]]
    scratch_bytes: int


def generate_c(description: Description, functions: Mapping[str, PrimFunc]) -> CSource:
    """Raises Rejected for what neither the accelerator nor the host can run."""
    helpers: set[tuple[str, str]] = set()
    transfers: set[str] = set()
    written = {
        name: _Function(description, func, helpers, transfers) for name, func in functions.items()
    }
    bodies = [each.text(name) for name, each in written.items()]
    scratch = max((each.scratch_bytes for each in written.values()), default=0)
    text = render(
        "kernels.c",
        description,
        bodies=bodies,
        helpers=sorted(helpers),
        transfers=transfers,
        scratch_bytes=scratch,
        needs_math=any("float" in dtype or not dtype for _, dtype in helpers)
        or any(word in body for body in bodies for word in ("INFINITY", "NAN")),
    )
    return CSource(text, {name: each.types for name, each in written.items()}, scratch)


class _Function:
    """The printer of one scheduled function as C."""

    def __init__(
        self,
        description: Description,
        func: PrimFunc,
        helpers: set[tuple[str, str]],
        transfers: set[str],
    ) -> None:
        self._description, self._func, self._transfers = description, func, transfers
        self._text = Expressions([call.function for _, call in description.calls()], helpers)
        self._out = CWriter(self._text)
        self.scratch_bytes = 0
        written = {store.buffer for store in ir.collect(func.body, tirx.BufferStore)}
        for block in ir.collect(func.body, s_tir.SBlock):
            written.update(region.source for region in block.writes)
        self.types = [
            f"{'' if param in written else 'const '}{c_type(ir.dtype_of(param))} *"
            for param in func.params
        ]

    def text(self, name: str) -> str:
        func, out = self._func, self._out
        names = [self._text.declare(_checked(param), "arg") for param in func.params]
        listed = ", ".join(map("".join, zip(self.types, names, strict=True)))
        with out.block(f"static void tuner_{name}({listed})"):
            used, body = ir.variables_in(func.body), func.body
            for param in [param for param in func.params if param not in used]:
                out.line(f"(void){self._text.of(param)};")
            if isinstance(body, s_tir.SBlockRealize) and not body.block.match_buffers:
                self._allocate(body.block.alloc_buffers, body.block.body)
                body = body.block.body
            for on_chip, nests in itertools.groupby(ir.statements_of(body), _uses_chip):
                if on_chip and self._description.has_rows:
                    self._layers(list(nests))
                elif on_chip:
                    nest = read_nest(self._description, list(nests))
                    Pipeline(self._description, nest, out, self._transfers).write()
                else:
                    self._counted(ir.sequence(list(nests)))
        return "\n".join(out.lines)

    def _allocate(self, buffers: Sequence[Buffer], body: Any = None) -> None:
        used = set(buffers) if body is None else ir.variables_in(body)
        for buffer in [each for each in buffers if each in used and not role_of(each)]:
            dtype, name = ir.dtype_of(buffer), self._text.declare(_checked(buffer), "temp")
            place = f"(void *)(tuner_scratch.bytes + {self.scratch_bytes})"
            self._out.line(f"{c_type(dtype)} *const {name} = {place};")
            size = math.prod(ir.shape_of(buffer)) * ir.bytes_per_element(dtype)
            self.scratch_bytes += round_up(size, _ALIGNMENT)

    def _layers(self, statements: Sequence[Any]) -> None:
        if not all(map(is_chip_block, statements)):
            raise Rejected("a description of format 2 runs whole layers, and takes no tiles")
        self._transfers.update(call.function for _, call in self._description.queued_calls())
        for statement in statements:
            write_layers(RowChip(self._description), statement.block, self._out)

    def _counted(self, statement: Any) -> None:
        work = fixed_work(statement, by_operation=self._description.has_rows)
        self._out.line(f"SIM_HOST_WORK({work}.0);")
        self._statement(statement)

    def _statement(self, statement: Any) -> None:
        out, text, kind = self._out, self._text, type(statement).__name__
        if kind == "SeqStmt":
            for each in statement.seq:
                self._statement(each)
        elif kind == "For":
            self._loop(statement)
        elif kind == "SBlockRealize":
            self._guarded(statement.predicate, lambda: self._block(statement))
        elif kind == "BufferStore":
            target = text.element(statement.buffer, statement.indices)
            out.line(f"{target} = {text.of(statement.value)};")
        elif kind == "IfThenElse":
            with out.block(f"if ({text.bare(statement.condition)})"):
                self._statement(statement.then_case)
            if statement.else_case is not None:
                with out.block("else"):
                    self._statement(statement.else_case)
        elif kind == "While":
            with out.block(f"while ({text.bare(statement.condition)})"):
                self._counted(statement.body)
        elif kind == "Bind":
            value, name = text.of(statement.value), text.declare(statement.var, "value")
            out.line(f"const {c_type(ir.dtype_of(statement.var))} {name} = {value};")
            out.line(f"(void){name};")
        elif kind == "AllocBuffer":
            self._allocate([statement.buffer])
        elif kind == "AttrStmt":
            self._statement(statement.body)
        elif not (kind == "Evaluate" and isinstance(statement.value, tirx.IntImm)):
            raise Rejected(f"the host's C has no form for {kind}")

    def _loop(self, loop: Any) -> None:
        if is_fixed(loop):
            with self._out.loops({loop.loop_var: int(loop.extent)}):
                self._statement(loop.body)
            return
        start, end = self._text.of(loop.min), self._text.of(loop.min + loop.extent)
        step = "1" if loop.step is None else self._text.of(loop.step)
        i = self._text.declare(loop.loop_var, "i")
        with self._out.block(f"for (int {i} = {start}; {i} < {end}; {i} += {step})"):
            self._counted(loop.body)

    def _block(self, realize: Any) -> None:
        block, text = realize.block, self._text
        for iterator, value in zip(block.iter_vars, realize.iter_values, strict=True):
            text.define(iterator.var, text.of(value))
        if instruction := called_instruction(self._description, block):
            if self._description.memory:
                raise Rejected(f"the operands of {instruction.function} are not on chip")
            regions = [match.source for match in block.match_buffers]
            operands = [
                (
                    f"&{text.element(each.source, [side.min for side in each.region])}",
                    ir.shape_of(each.source),
                )
                for each in regions
            ]
            self._out.instruction(
                instruction, int(block.match_buffers[1].buffer.shape[0]), operands
            )
            return
        if block.match_buffers:
            raise Rejected(
                f"block {block.name_hint} has a view, which the host's C has no form for"
            )
        self._allocate(block.alloc_buffers, block.body)
        if block.init is not None:
            reducing = [each for each in block.iter_vars if each.iter_type == each.CommReduce]
            first = [tirx.EQ(each.var, each.dom.min) for each in reducing if _may_vary(each)]
            condition = tirx.all(*first) if first else tirx.const(True)
            self._guarded(condition, lambda: self._statement(block.init))
        self._statement(block.body)

    def _guarded(self, condition: Any, write: Any) -> None:
        if isinstance(condition, tirx.IntImm) and condition.value:
            write()
            return
        with self._out.block(f"if ({self._text.bare(condition)})"):
            write()


def _may_vary(iterator: Any) -> bool:
    return getattr(iterator.dom.extent, "value", None) != 1


def _uses_chip(statement: Any) -> bool:
    buffers = filter(ir.is_buffer, ir.variables_in(statement))
    return is_chip_block(statement) or any(map(role_of, buffers))


def host_cycles(description: Description, func: PrimFunc) -> float:
    """The cycles for which the host computes in one call, apart from loops of unknown length."""
    body = func.body.block.body if isinstance(func.body, s_tir.SBlockRealize) else func.body
    nests = itertools.filterfalse(_uses_chip, ir.statements_of(body))
    work = sum(fixed_work(nest, by_operation=description.has_rows) for nest in nests)
    return work * description.host_rate


def _checked(buffer: Buffer) -> Buffer:
    if not ir.is_buffer(buffer) or not all(isinstance(n, tirx.IntImm) for n in buffer.shape):
        raise Rejected(f"{buffer.name} is not an array of a fixed shape")
    if math.prod(ir.shape_of(buffer)) > _MOST_ELEMENTS:
        raise Rejected(f"{buffer.name} has more elements than a 32-bit index reaches")
    return buffer
