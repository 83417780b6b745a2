"""What an accelerator is, as far as tuning needs to know. A TOML file has this form."""

import hashlib
import json
import math
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from search_spaces.accelerator import row_rules
from search_spaces.accelerator.calls import (
    PADS,
    DriverCall,
    Fence,
    Instruction,
    QueuedCall,
    Setup,
    Transfer,
)
from search_spaces.accelerator.fields import (
    Bits,
    Count,
    Cycles,
    Mistake,
    Rate,
    Role,
    Size,
    Table,
    bytes_of,
    round_up,
)

Direction = Literal["load", "store", "move"]


class AddressFlags(Table):
    """The bits that the addresses of a memory carry above their number."""

    select: Bits = 0
    """Set in every address of this memory."""
    accumulate: Bits = 0
    """Makes a write add to what is there."""
    raw: Bits = 0
    """Makes a store give the sums as they are."""

    @property
    def mask(self) -> int:
        return self.select | self.accumulate | self.raw


class Granule(Table):
    """The bytes of which a DMA call's numbers for main memory must be multiples."""

    address: Size = 1
    """For the start of a box, counted from the start of its array."""
    size: Size = 1
    """For the length of a row."""
    stride: Size = 1
    """For the step between rows."""


class Memory(Table):
    """An on-chip memory, addressed from 0."""

    size: Size
    """Its capacity."""
    holds: Annotated[list[Role], Field(min_length=1)]
    """The operands that lie in it. Several share it."""
    alignment: Size = 1
    """Every buffer starts at a multiple of this."""
    id: Annotated[int, Field(ge=0, lt=2**31)] = 0
    """What a DMA call gets as its argument `memory`."""
    row_bytes: Size | None = None
    """The size of a row, inside which nothing can start. By default, a row of the widest tile."""
    addresses: Literal["bytes", "rows"] = "bytes"
    """What its addresses count. With rows, strides inside it count rows too."""
    flags: AddressFlags = AddressFlags()


class Dma(Table):
    """The engine that moves boxes between main memory and the on-chip memories."""

    bytes_per_cycle: Rate
    """The bandwidth of main memory, which loads and stores share."""
    latency: Cycles = 0
    """Cycles from the end of a transfer until another queue may rely on it."""
    call_cycles: Cycles = 0
    """What each call costs beyond its rows."""
    request_bytes: Size | None = None
    """A row is moved in requests of at most this size. By default one request moves a row."""
    request_cycles: Cycles = 0
    """The least that a request takes."""
    max_rows: Count | None = None
    """The most rows that one call moves, padding apart."""
    max_row_bytes: Size | None = None
    """The longest row that one call moves, padding apart."""
    contiguous_rows: bool = True
    """If false, calls take `column_stride` and a row may be scattered in main memory."""
    max_padding: Cycles = 0
    """How many rows or elements of zeros a load can add on each side."""
    counts: Literal["elements", "vectors"] = "elements"
    """What offsets, lengths, padding and strides in main memory count. A vector fills a row."""
    granule: Granule = Granule()
    broadcasts: bool = False
    """Whether a load with a stride of 0 reads its row once, and writes an on-chip row a cycle."""
    max_pool: Count = 3
    """The largest window and stride of a store that pools."""
    max_pool_extent: Count | None = None
    """The most that a store which pools takes as a number of pixels."""
    pool_fill: Annotated[int, Field(ge=-128, le=255)] | None = None
    """What a pooling window reads beyond the image. By default, such places do not count."""
    load: Annotated[list[Transfer], Field(min_length=1)]
    """The calls that copy from main memory."""
    store: Annotated[list[Transfer], Field(min_length=1)]
    """The calls that copy to main memory."""
    move: Annotated[list[Transfer], Field(max_length=1)] = []  # noqa: RUF012
    """The call that requantizes sums into the memory of the inputs, for the next layer."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key, direction, call in self.transfers():
            try:
                call.check_direction(direction)
            except Mistake as mistake:
                raise Mistake(f"{key}.{mistake.key}", str(mistake)) from None
            if call.takes("column_stride") == self.contiguous_rows:
                text = "give 'column_stride' if contiguous_rows is false, and only then"
                raise Mistake(f"{key}.args", text)
            pads = direction == "load" and self.max_padding > 0
            if any(call.takes(name) != pads for name in PADS):
                text = f"give a load {', '.join(PADS)} if max_padding is above 0, and only then"
                raise Mistake(f"{key}.args", text)
        return self

    def transfers(self) -> Iterator[tuple[str, Direction, Transfer]]:
        yield from ((f"load[{i}]", "load", call) for i, call in enumerate(self.load))
        yield from ((f"store[{i}]", "store", call) for i, call in enumerate(self.store))
        yield from ((f"move[{i}]", "move", call) for i, call in enumerate(self.move))

    def serving(self, direction: Direction, role: Role) -> list[Transfer]:
        return [call for call in getattr(self, direction) if role in call.operands]


class Host(Table):
    """The processor that calls the driver, and does what the accelerator cannot."""

    cycles_per_element: Rate = 1.0
    """In format 1, for each element that it writes, and each term that it adds to a sum."""
    cycles_per_operation: Rate = 1.0
    """In format 2, for each load, store and arithmetic operation on an element."""
    cycles_per_command: Rate = 4.0
    """In format 2, for each command that it issues."""
    integer_type: Literal[
        "int", "unsigned", "long", "int32_t", "uint32_t", "uint64_t", "size_t"
    ] = "int"
    """The C type of the driver's sizes, strides and on-chip addresses."""


class Description(Table):
    """An accelerator. Without memories, its instructions take pointers and return when done."""

    format: Literal[1, 2] = 1
    """1 for an idealised chip. 2 for one whose memories have rows, and whose host pays in full."""
    name: str = ""
    """A label for people. It has no effect."""
    memory: dict[str, Memory] = {}  # noqa: RUF012
    """The on-chip memories by name."""
    instruction: Annotated[list[Instruction], Field(min_length=1)]
    """The compute instructions."""
    dma: Dma | None = None
    """Needed with on-chip memories."""
    fence: Fence | None = None
    """Needed with on-chip memories."""
    setup: Setup | None = None
    """Needed if a call takes a handle."""
    host: Host = Host()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("dma", "fence"):
            if (getattr(self, key) is None) == bool(self.memory):
                raise Mistake(key, "give it if there is a [memory.NAME] table, and only then")
        seen = set()
        for key, call in self.calls():
            if call.function in seen:
                raise Mistake(f"{key}.function", f"{call.function!r} is used twice; rename one")
            seen.add(call.function)
        if self.has_rows:
            row_rules.check_rows(self)
            return self
        row_rules.check_no_rows(self)
        for number, each in enumerate(self.instruction):
            for name in ("a_stride", "a_plane_stride")[: len(each.shape) - 1]:
                if each.kind == "dot" and not each.takes(name):
                    text = f"a dot over a window needs {name!r}; add it"
                    raise Mistake(f"instruction[{number}].args", text)
        if self.dma is not None:
            for number, instruction in enumerate(self.instruction):
                self._check_instruction(f"instruction[{number}]", instruction, self.dma)
            for key, _, call in self.dma.transfers():
                self._check_transfer(f"dma.{key}", call, self.dma)
        return self

    @property
    def has_rows(self) -> bool:
        return self.format > 1

    def queued_calls(self) -> Iterator[tuple[str, QueuedCall]]:
        """The instructions and the DMA calls, each with the key of its table."""
        yield from ((f"instruction[{i}]", each) for i, each in enumerate(self.instruction))
        if self.dma is not None:
            yield from ((f"dma.{key}", call) for key, _, call in self.dma.transfers())

    def calls(self) -> Iterator[tuple[str, DriverCall]]:
        """Every function of the driver, with the key of its table."""
        for key, call in self.queued_calls():
            yield key, call
            if call.config is not None:
                yield f"{key}.config", call.config
        if self.fence is not None:
            yield "fence", self.fence
        if self.setup is not None:
            yield "setup", self.setup

    @property
    def host_rate(self) -> float:
        """The cycles of one unit of the host's work, which is an operation or else an element."""
        return self.host.cycles_per_operation if self.has_rows else self.host.cycles_per_element

    @property
    def uses_handle(self) -> bool:
        return any(call.takes("handle") for _, call in self.calls())

    @property
    def peak_products(self) -> float | None:
        """The multiplications in a cycle of the fastest instruction that multiplies."""
        products = (each for each in self.instruction if each.kind in ("gemm", "dot"))
        return max((math.prod(each.shape) / each.cycles for each in products), default=None)

    def memory_name(self, role: Role) -> str:
        names = [name for name, memory in self.memory.items() if role in memory.holds]
        if len(names) != 1:
            raise Mistake("memory", f"{len(names)} memories hold {role!r}; put it in one's holds")
        return names[0]

    def memory_of(self, role: Role) -> Memory:
        return self.memory[self.memory_name(role)]

    def element_sizes(self, roles: list[Role]) -> set[int]:
        return {
            bytes_of(each.dtypes[operand])
            for each in self.instruction
            for operand, role in each.roles.items()
            if role in roles
        }

    def fill_for(self, instruction: Instruction) -> Instruction | None:
        """What clears the accumulators of a gemm or a dot that cannot overwrite them itself."""
        if instruction.kind == "elementwise" or instruction.takes("accumulate"):
            return None
        fills = (each for each in self.instructions if each.kind == "fill")
        return next((each for each in fills if each.output_dtype == instruction.output_dtype), None)

    @cached_property
    def instructions(self) -> list[Instruction]:
        """In an order that does not depend on the file's."""
        return sorted(self.instruction, key=lambda each: each.function)

    @cached_property
    def digest(self) -> str:
        """Of the meaning: no label, order or value that is the default anyway changes it."""
        meaning = self.model_dump(exclude_defaults=True, exclude={"name"})
        meaning["memory"] = list(meaning.get("memory", {}).values())
        for dumped, each in zip(meaning["instruction"], self.instruction, strict=True):
            dumped |= {"input_dtype": each.dtypes.get("a"), "weight_dtype": each.dtypes.get("b")}
        return hashlib.sha256(_canonical(meaning).encode()).hexdigest()[:12]

    def _check_instruction(self, key: str, instruction: Instruction, dma: Dma) -> None:
        needed = dict.fromkeys(self.memory, 0)
        for operand, role in instruction.roles.items():
            size = math.prod(instruction.tiles[operand]) * bytes_of(instruction.dtypes[operand])
            name, memory = self.memory_name(role), self.memory_of(role)
            needed[name] = round_up(needed[name], memory.alignment) + size
            if needed[name] > memory.size:
                raise Mistake(
                    f"{key}.shape",
                    f"its tiles need {needed[name]:,} bytes and memory.{name}.size is "
                    f"{memory.size:,}; give a smaller shape or a larger size",
                )
            direction: Direction = "store" if operand == "out" else "load"
            if (count := len(dma.serving(direction, role))) != 1:
                text = f"{count} calls move {role!r}; put it in the operands of one"
                raise Mistake(f"dma.{direction}", text)
        clears = instruction.takes("accumulate") or self.fill_for(instruction)
        if instruction.kind in ("gemm", "dot") and not clears:
            fix = f"add 'accumulate', or a fill instruction for {instruction.output_dtype}"
            raise Mistake(f"{key}.args", f"nothing clears its sums; {fix}")

    def _check_transfer(self, key: str, call: Transfer, dma: Dma) -> None:
        ids = {self.memory_name(role): self.memory_of(role).id for role in call.operands}
        if len(ids) > 1 and not (call.takes("memory") and len(set(ids.values())) == len(ids)):
            fix = "add 'memory' and give each an id of its own, or give each memory a call"
            raise Mistake(f"{key}.args", f"it serves {' and '.join(ids)}; {fix}")
        sizes = self.element_sizes(call.operands)
        if len(sizes) > 1 and not call.takes("element_bytes"):
            raise Mistake(f"{key}.args", "its elements differ in size; add 'element_bytes'")
        if dma.max_row_bytes is not None and dma.max_row_bytes < max(sizes, default=1):
            raise Mistake("dma.max_row_bytes", f"an element has {max(sizes)} bytes; give more")


def _canonical(value: Any, key: str = "") -> str:
    if isinstance(value, dict):
        return json.dumps({name: _canonical(value[name], name) for name in sorted(value)})
    if isinstance(value, list):
        items = [_canonical(item) for item in value]
        return json.dumps(items if key in ("args", "shape", "reads") else sorted(set(items)))
    return json.dumps(value)
