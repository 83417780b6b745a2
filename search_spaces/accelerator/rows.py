"""The facts that follow from a description of format 2, whose memories have rows."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from search_spaces.accelerator.calls import Instruction, Transfer
from search_spaces.accelerator.fields import Role, bytes_of

if TYPE_CHECKING:
    from search_spaces.accelerator.description import Description, Dma

OPERANDS: dict[Role, str] = {"input": "a", "weight": "b", "output": "out"}


@dataclass(frozen=True, eq=False)
class RowChip:
    """An accelerator whose one multiplying instruction works on rows of its memories.

    A row of the input holds `depth` channels of one pixel, and a row of the sums `columns`. A call
    takes up to `height` pixels. A dot product has one pixel and one column, and may have a window.
    """

    description: "Description"

    @cached_property
    def dma(self) -> "Dma":
        assert self.description.dma is not None
        return self.description.dma

    @cached_property
    def product(self) -> Instruction:
        return next(each for each in self.description.instruction if each.kind != "fill")

    @cached_property
    def height(self) -> int:
        return self.product.shape[0] if self.product.kind == "gemm" else 1

    @cached_property
    def columns(self) -> int:
        return self.product.shape[1] if self.product.kind == "gemm" else 1

    @cached_property
    def depth(self) -> int:
        return self.product.shape[2 if self.product.kind == "gemm" else 0]

    @cached_property
    def window(self) -> tuple[int, int]:
        sizes = [1, 1, *self.product.shape[1:]] if self.product.kind == "dot" else [1, 1]
        return sizes[-2], sizes[-1]

    @cached_property
    def sizes(self) -> dict[Role, int]:
        """The bytes of an element of each operand."""
        return {role: bytes_of(self.product.dtypes[name]) for role, name in OPERANDS.items()}

    @cached_property
    def widths(self) -> dict[Role, int]:
        """The elements in one line of each operand's tile."""
        by_depth = self.product.transposed_b or self.product.kind == "dot"
        weight = self.depth if by_depth else self.columns
        return {"input": self.depth, "weight": weight, "output": self.columns}

    def row_bytes_of(self, name: str) -> int:
        memory = self.description.memory[name]
        return memory.row_bytes or max(self.widths[r] * self.sizes[r] for r in memory.holds)

    @cached_property
    def row_bytes(self) -> dict[Role, int]:
        return {role: self.row_bytes_of(self.description.memory_name(role)) for role in OPERANDS}

    @cached_property
    def lanes(self) -> dict[Role, int]:
        """The elements that a row of each operand's memory has room for."""
        return {role: self.row_bytes[role] // self.sizes[role] for role in OPERANDS}

    @cached_property
    def weight_rows(self) -> int:
        """The rows of a tile of weights: one for each line, unless one row holds them all."""
        elements = self.depth * self.columns * math.prod(self.window)
        return 1 if elements == self.lanes["weight"] else elements // self.widths["weight"]

    @cached_property
    def weight_pitch(self) -> int:
        """The elements from one line of a tile of weights to the next."""
        return self.widths["weight"] if self.weight_rows == 1 else self.lanes["weight"]

    @cached_property
    def loads(self) -> dict[Role, Transfer]:
        """The call that loads each operand as it is. For the sums, that is the bias."""
        plain = [call for call in self.dma.load if not call.scaling or call.takes("narrow")]
        return {role: call for call in plain for role in call.operands}

    @cached_property
    def term_load(self) -> Transfer | None:
        """The call that scales narrow elements on their way into the sums."""
        return next((call for call in self.dma.load if call.scaling), None)

    @cached_property
    def raw_store(self) -> Transfer | None:
        has_flag = self.description.memory_of("output").flags.raw
        calls = (c for c in self.dma.store if not c.scaling or c.takes("narrow") or has_flag)
        return next(calls, None)

    @cached_property
    def narrow_store(self) -> Transfer | None:
        return next((call for call in self.dma.store if call.scaling), None)

    @cached_property
    def move(self) -> Transfer | None:
        return next(iter(self.dma.move), None)

    @cached_property
    def fill(self) -> Instruction | None:
        """What clears the sums, if the product cannot overwrite them."""
        return (
            None if self.chooses_to_add(self.product) else self.description.fill_for(self.product)
        )

    @cached_property
    def channel_width(self) -> int | None:
        """The channels in a tile of a layer that mixes no channels, if the chip can run one."""
        is_partial = self.product.takes("columns") and self.product.takes("depth")
        is_whole = self.depth == self.columns or (is_partial and self.granule("input") == 1)
        return min(self.depth, self.columns) if is_whole and self.product.kind == "gemm" else None

    def chooses_to_add(self, call: Instruction | Transfer) -> bool:
        return call.takes("accumulate") or self.description.memory_of("output").flags.accumulate > 0

    def granule(self, role: Role) -> int:
        """The bytes of which everything that a DMA call says about main memory is a multiple."""
        vector = self.row_bytes[role] if self.dma.counts == "vectors" else 1
        return math.lcm(vector, *dict(self.dma.granule).values())

    def reads_in_place(self, channels: int) -> bool:
        """Whether an image with this many channels, which come last, can be loaded as it lies."""
        is_whole = channels % self.depth == 0 or self.product.takes("depth")
        return is_whole and channels * self.sizes["input"] % self.granule("input") == 0

    def writes_in_place(self, channels: int, *, narrow: bool) -> bool:
        return channels * self.sizes["input" if narrow else "output"] % self.granule("output") == 0

    def why_not_pool(self, size: int, stride: int, pitch: int) -> str | None:
        """Why no store can take the maximum of square windows, into lines of `pitch` pixels."""
        if self.narrow_store is None or not self.narrow_store.takes("pool_size"):
            return "no store of this chip pools"
        if max(size, stride) > self.dma.max_pool:
            return f"its stores pool windows and strides of up to {self.dma.max_pool}"
        if pitch > (self.dma.max_pool_extent or pitch):
            return f"its stores pool into lines of up to {self.dma.max_pool_extent} pixels"
        return None
