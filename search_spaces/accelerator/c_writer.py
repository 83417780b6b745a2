"""Lines of C with their indentation, and calls of the driver with their arguments in order."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

from search_spaces.accelerator.c_expressions import Expressions
from search_spaces.accelerator.calls import DriverCall, Instruction
from search_spaces.accelerator.fields import bytes_of
from search_spaces.errors import Rejected
from search_spaces.ir import Var


class CWriter:
    """A writer of indented lines of C, and of calls of the driver."""

    def __init__(self, expressions: Expressions) -> None:
        self.expressions = expressions
        self.lines: list[str] = []
        self._depth = 0

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def block(self, head: str = "", ending: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line(f"}}{ending}")

    @contextlib.contextmanager
    def loops(self, extents: Mapping[Var, int]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for var, extent in extents.items():
                if extent == 1:
                    self.expressions.define(var, "0")
                else:
                    i = self.expressions.declare(var, "i")
                    stack.enter_context(self.block(f"for (int {i} = 0; {i} < {extent}; ++{i})"))
            yield

    def call(self, call: DriverCall, values: Mapping[str, object]) -> None:
        args = (arg if isinstance(arg, int) else values[arg] for arg in call.args)
        self.line(f"{call.function}({', '.join(map(str, args))});")

    def instruction(
        self,
        instruction: Instruction,
        rows: int,
        operands: Sequence[tuple[str, Sequence[int]]],
        accumulate: str = "1",
    ) -> None:
        """Each operand is an address, and the shape of the buffer that the tile is part of."""
        shape = instruction.shape
        values: dict[str, object] = {"accumulate": accumulate}
        if instruction.kind == "dot":
            values["depth"] = rows
        else:
            values |= dict(zip(("rows", "columns", "depth"), (rows, *shape[1:]), strict=False))
        cut = instruction.model_copy(update={"shape": [rows, *shape[1:]]})
        for (name, tile), (address, whole) in zip(cut.tiles.items(), operands, strict=True):
            values[name] = address
            for rank, word in enumerate(("stride", "plane_stride")[: len(tile) - 1], start=1):
                key, stride = f"{name}_{word}", math.prod(whole[-rank:])
                if not instruction.takes(key) and instruction.takes("stride"):
                    key = "stride"
                given = (
                    values.get(key, stride) if instruction.takes(key) else math.prod(tile[-rank:])
                )
                if given != stride and tile[-rank - 1] > 1:
                    raise Rejected(
                        f"{name} has a stride of {stride}, "
                        f"but {instruction.function} steps by {given}"
                    )
                values |= {key: stride, f"{key}_bytes": stride * bytes_of(instruction.dtypes[name])}
        # The strides of a tile that has no rows are never used.
        self.call(instruction, dict.fromkeys(map(str, instruction.args), 0) | values)
