"""One TOSA operator while it is being read. Here the spellings of its arguments become one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer
from search_spaces.stages import Reducer
from tuner.graph.builder import GraphBuilder
from tuner.graph.errors import Unsupported, require
from tuner.graph.formulas import identity_of, literal
from tuner.graph.integer.scales import Array
from tuner.graph.operators.base import Operator
from tuner.graph.shapes import Window
from tuner.workloads.tosa.parser import Statement


@dataclass(frozen=True, eq=False)
class TosaOperation:
    """One statement of the text, with the values that its operands have in the graph."""

    builder: GraphBuilder
    statement: Statement
    operands: Sequence[Buffer]

    @property
    def name(self) -> str:
        return self.statement.name.removeprefix("tosa.")

    @property
    def dtype(self) -> str:
        """That of the result."""
        return self.statement.types[0].dtype

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def ignores_nan(self) -> bool:
        """Whether a maximum, a minimum or a clamp of floats takes the number before a NaN."""
        mode = self.attribute("nan_mode", "PROPAGATE")
        require(mode in ("PROPAGATE", "IGNORE"), "its nan_mode is neither PROPAGATE nor IGNORE")
        return self.is_float and mode == "IGNORE"

    def extreme(self, operator: Operator, reducer: Reducer) -> Buffer:
        """Applies a maximum or minimum. One that ignores NaN gives it if there is nothing else."""
        builder, x = self.builder, self.tensor(0)
        if not self.ignores_nan:
            return builder.add(operator, x)
        start, nan = identity_of(reducer, self.dtype), literal(np.nan, self.dtype)
        numbers = builder.elementwise("number", lambda v: tirx.Select(tirx.isnan(v), start, v), x)
        marks = builder.elementwise("mark", lambda v: tirx.Select(tirx.isnan(v), start, -start), x)
        return builder.elementwise(
            reducer,
            lambda found, mark: tirx.Select(tirx.EQ(mark, start), nan, found),
            *(builder.add(operator, each) for each in (numbers, marks)),
        )

    def tensor(self, position: int) -> Buffer:
        require(position < len(self.operands), f"its operand {position} is missing")
        return self.operands[position]

    def shape(self, position: int) -> tuple[int, ...]:
        return ir.shape_of(self.tensor(position))

    def constant(self, position: int, what: str) -> Array:
        if (data := self.builder.data_of(self.tensor(position))) is None:
            raise Unsupported(f"with {what} computed from an input")
        return data

    def attribute(self, name: str, default: Any = None) -> Any:
        attributes = self.statement.attributes
        quantization = attributes.get("quantization_info")
        value = (quantization if isinstance(quantization, dict) else {}).get(name, default)
        value = attributes.get(name, value)
        require(value is not None, f"its attribute {name} is missing")
        return value

    def integers(self, name: str, position: int | None = None, default: Any = None) -> list[int]:
        """What is an attribute in one version of TOSA may be the operand `position` in another."""
        if position is not None and position < len(self.operands):
            values = self.constant(position, name)
        else:
            given = self.attribute(name, default)
            numbers = given if isinstance(given, list) else [given]
            require(all(isinstance(n, int) for n in numbers), f"its {name} is not an integer")
            values = np.array(numbers)
        require(values.dtype.kind in "iu" or not values.size, f"its {name} is not an integer")
        return values.ravel().tolist()

    def integer(self, name: str, position: int | None = None, default: int | None = None) -> int:
        values = self.integers(name, position, default)
        require(len(values) == 1, f"its {name} is not one number")
        return values[0]

    def zero_point(self, name: str, position: int, dtype: str) -> int:
        """That of a tensor of `dtype`. The operand is signless, so 128 in a uint8 reads as -128."""
        if "float" in dtype:
            return 0
        value, limits = self.integer(name, position, 0), np.iinfo(dtype)
        if value < 0 == limits.min and position < len(self.operands):
            value += 2**limits.bits
        require(limits.min <= value <= limits.max, f"its {name} {value} is outside {dtype}")
        return value

    def windows(self, taps: Sequence[int]) -> tuple[Window, Window]:
        strides, pads = self.integers("stride"), self.integers("pad")
        dilations = self.integers("dilation", default=[1, 1])
        counts = list(map(len, (taps, strides, dilations, pads)))
        require(counts == [2, 2, 2, 4], "its window does not have two axes")
        rows, columns = (
            Window(taps[i], strides[i], dilations[i], *pads[2 * i : 2 * i + 2]) for i in (0, 1)
        )
        return rows, columns

    def accept_types(self, *allowed: Sequence[str]) -> None:
        """Each of `allowed` has the types of the first operands, and then that of the result."""
        count = len(allowed[0]) - 1
        types = (*(ir.dtype_of(self.tensor(position)) for position in range(count)), self.dtype)
        if types not in map(tuple, allowed):
            raise Unsupported(f"on {' and '.join(dict.fromkeys(types))}")


Converter: TypeAlias = Callable[[TosaOperation], Buffer]
