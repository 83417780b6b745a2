"""The functions of a driver: what each does, what it costs and how it is called."""

import math
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from search_spaces.accelerator.fields import CName, Count, Cycles, Dtype, Mistake, Role, Table

PADS = ("pad_top", "pad_bottom", "pad_left", "pad_right")
POOLING = (
    *("pool_size", "pool_stride", "pool_top", "pool_left", "pool_rows", "pool_columns"),
    *("pool_pitch", "image_rows", "image_columns"),
)
_SCALING = ("narrow", "scale", "multiplier", "shift", "zero_point", "round_twice")
_REQUANTIZING = (*_SCALING, "multipliers", "shifts", "relu", "low", "high")
#: The arguments that format 2 adds to the DMA calls of each direction.
ROW_ARGUMENTS = {
    "load": ("base", "offset", "tile_stride", "accumulate", *_SCALING, "left_shift"),
    "store": ("base", "offset", "tile_stride", *_REQUANTIZING, *POOLING),
    "move": _REQUANTIZING,
}
_STRIDES = ("out_stride", "a_stride", "b_stride")
_PLANES = ("a_plane_stride", "b_plane_stride")
#: For each kind: how many sizes its shape has, the arguments that it needs, and those it may take.
_KINDS = {
    "gemm": (
        (3,),
        ("out", "a", "b"),
        (*_STRIDES, "rows", "columns", "depth", "accumulate", "new_weights"),
    ),
    "dot": ((1, 2, 3), ("out", "a", "b"), (*_STRIDES[1:], *_PLANES, "depth", "accumulate")),
    "elementwise": ((2,), ("out", "a", "b"), (*_STRIDES, "stride", "rows", "columns")),
    "fill": ((2,), ("out",), ("out_stride", "rows", "columns")),
}
_LARGEST_TILE = 2**22


def _argument(value: Any) -> Any:
    if not (isinstance(value, str) or (type(value) is int and 0 <= value < 2**31)):
        raise ValueError(f"{value!r} is no argument; give a name in quotes, or a number from 0 up")
    return value


Argument = Annotated[
    str | int, BeforeValidator(_argument), WithJsonSchema({"type": ["string", "integer"]})
]


class DriverCall(Table):
    """A function of the driver, with the order of its arguments."""

    function: CName
    """The driver's C function."""
    args: list[Argument]
    """Its arguments in order. A number is passed as it is."""

    @property
    def names(self) -> list[str]:
        """The arguments that are no fixed numbers."""
        return [arg for arg in self.args if isinstance(arg, str)]

    def takes(self, name: str) -> bool:
        """Whether it has this argument, counted in elements or in bytes."""
        return name in self.names or f"{name}_bytes" in self.names

    def check_args(self, needed: Sequence[str], optional: Collection[str]) -> None:
        strides = [name for name in optional if "stride" in name and name not in POOLING]
        known = [*needed, *optional, *(f"{name}_bytes" for name in strides), "handle"]
        names = self.names
        for name in names:
            if name not in known:
                raise Mistake("args", f"{name!r} is unknown; choose from {', '.join(known)}")
            if names.count(name) > 1:
                raise Mistake("args", f"{name!r} is there twice; keep one")
        if missing := [name for name in needed if name not in names]:
            raise Mistake("args", f"{missing[0]!r} is missing; add it")


class Setup(DriverCall):
    """The call with which each kernel begins. It returns the `handle`, if any call takes one."""

    cycles: Cycles = 0
    """How long the host waits for it."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.names:
            raise Mistake("args", f"it takes only numbers; remove {self.names[0]!r}")
        return self


class Configuration(DriverCall):
    """A call that sets some arguments of another call, which the chip then keeps as state."""

    cycles: Cycles = 0
    """How long it occupies the queue of the call that it configures."""


class QueuedCall(DriverCall):
    """A call that gives work to one of the queues."""

    commands: Count = 1
    """How many commands the host issues for one call."""
    config: Configuration | None = None
    """The call that sets those of its arguments which are state. It is made when they change."""

    @property
    def names(self) -> list[str]:
        """The arguments that are no fixed numbers, with those that are state."""
        own, state = super().names, self.config.names if self.config else []
        return own + [name for name in state if name != "handle" or name not in own]


class Instruction(QueuedCall):
    """One operation of the compute queue."""

    kind: Literal["gemm", "dot", "elementwise", "fill"]
    """gemm and dot add products to `out`, elementwise sets it to `a op b`, fill sets it to 0."""
    shape: list[Count]
    """gemm: [rows, columns, depth]. dot: [depth], then any window. Others: [rows, columns]."""
    op: Literal["add", "subtract", "multiply", "max", "min"] | None = None
    """What an elementwise instruction computes."""
    input_dtype: Dtype | None = None
    """The type of `a`. By default that of `out`."""
    weight_dtype: Dtype | None = None
    """The type of `b`. By default that of `a`."""
    output_dtype: Dtype
    """The type of `out`, in which the arithmetic is done."""
    transposed_b: bool = False
    """Whether a gemm's `b` is (columns, depth), not (depth, columns)."""
    reads: Annotated[list[Role], Field(min_length=2, max_length=2)] = ["input", "weight"]  # noqa: RUF012
    """The operands in whose memories `a` and `b` lie."""
    cycles: Count
    """How long a call of the whole shape occupies the queue. Fewer rows take their share."""
    min_cycles: Count = 1
    """The least that any call takes."""
    preload_cycles: Cycles = 0
    """The least that a call takes if its `b` is not that of the call before."""
    latency: Cycles = 0
    """Further cycles until another queue may use the result."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        ranks, needed, optional = _KINDS[self.kind]
        if len(self.shape) not in ranks:
            sizes = " or ".join(map(str, ranks))
            raise Mistake("shape", f"a {self.kind} has {sizes} sizes, not {len(self.shape)}")
        if not (self.kind != "fill") < math.prod(self.shape) <= _LARGEST_TILE:
            raise Mistake("shape", f"give a tile of 2 to {_LARGEST_TILE:,} operations")
        if (self.op is None) == (self.kind == "elementwise"):
            raise Mistake("op", "give it for an elementwise instruction, and for no other")
        if self.transposed_b and self.kind != "gemm":
            raise Mistake("transposed_b", "only a gemm has it; remove it")
        if "float" not in self.output_dtype and any("float" in t for t in self.dtypes.values()):
            raise Mistake("output_dtype", "floats cannot have an integer result; give a float type")
        self.check_args(needed, optional)
        return self

    @property
    def dtypes(self) -> dict[str, str]:
        """Of each operand, `out` first."""
        a = self.input_dtype or self.output_dtype
        every = {"out": self.output_dtype, "a": a, "b": self.weight_dtype or a}
        return {name: dtype for name, dtype in every.items() if name in self.names}

    @property
    def roles(self) -> dict[str, Role]:
        every: dict[str, Role] = {"out": "output", "a": self.reads[0], "b": self.reads[1]}
        return {name: every[name] for name in self.dtypes}

    @property
    def tiles(self) -> dict[str, tuple[int, ...]]:
        """The shape of each operand."""
        return {
            name: tuple(self.shape[axis] for axis in axes) or (1,)
            for name, axes in self.operand_axes.items()
        }

    @property
    def operand_axes(self) -> dict[str, tuple[int, ...]]:
        """For each operand, the positions in `shape` of its dimensions."""
        if self.kind == "gemm":
            return {"out": (0, 1), "a": (0, 2), "b": (1, 2) if self.transposed_b else (2, 1)}
        every = tuple(range(len(self.shape)))
        return dict.fromkeys(self.dtypes, every) | ({"out": ()} if self.kind == "dot" else {})

    @property
    def row_counts(self) -> list[int]:
        """What the first size of a call may be. Of a tall tile's counts, only some are used."""
        most, step = self.shape[0], -(-self.shape[0] // 32)
        fewer = range(step, most, step) if self.takes("rows") else ()
        return [rows for rows in (*fewer, most) if rows * math.prod(self.shape[1:]) > 1]

    def is_strided(self, operand: str) -> bool:
        """Whether the operand may be a part of a wider buffer."""
        is_one_row = math.prod(self.tiles[operand][:-1]) == 1
        return is_one_row or self.takes(f"{operand}_stride") or self.takes("stride")

    def cycles_for(self, rows: int) -> int:
        return max(-(-self.cycles * rows // self.shape[0]), self.min_cycles)


class Transfer(QueuedCall):
    """A DMA call that copies a 2-D box."""

    operands: Annotated[list[Role], Field(min_length=1)]
    """The operands that it moves."""
    tile_stride: Count | None = None
    """If it cuts a box into tiles that always lie the same number of on-chip rows apart: that."""

    @property
    def cuts_tiles(self) -> bool:
        """Whether a row of the box that is wider than an on-chip row goes on in another tile."""
        return self.tile_stride is not None or self.takes("tile_stride")

    @property
    def scaling(self) -> Literal["float", "integer"] | None:
        """The arithmetic in which it converts between sums and narrow elements, if it does."""
        if self.takes("multiplier") or self.takes("multipliers"):
            return "integer"
        return "float" if self.takes("scale") else None

    def check_direction(self, direction: str) -> None:
        ends = ["dst", "src"]
        if direction != "move" and (self.takes("base") or self.takes("offset")):
            ends = ["dst" if direction == "load" else "src", "base", "offset"]
        sizes = ("rows", "columns", "row_bytes", "src_stride", "dst_stride", "column_stride")
        more = [name for name in ROW_ARGUMENTS[direction] if name not in ends]
        self.check_args(ends, (*sizes, *PADS, "memory", "element_bytes", *more))
        if not (self.takes("columns") or self.takes("row_bytes")):
            raise Mistake("args", "the length of a row is missing; add 'columns' or 'row_bytes'")


class Fence(DriverCall):
    """A call that makes the queue `waiter` wait for all that `signaller` was given so far.

    Without those two arguments, everything waits for everything.
    """

    cycles: Cycles = 0
    """What a wait costs beyond the work that it waits for."""
    tracks_hazards: bool = False
    """Whether the chip itself orders its queues by the rows that they touch."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        pair = ("waiter", "signaller")
        self.check_args(pair if any(map(self.takes, pair)) else (), pair)
        return self
