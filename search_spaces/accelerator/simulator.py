"""The simulator's C. What each call computes is printed from its formula in `meaning`."""

from dataclasses import dataclass

from tvm import tirx

from search_spaces.accelerator import meaning
from search_spaces.accelerator.c_expressions import Expressions
from search_spaces.accelerator.calls import Instruction
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.rows import RowChip
from search_spaces.accelerator.templating import render
from search_spaces.ir import Expr


def simulator_name(description: Description) -> str:
    """The device under which its cycles are stored. Each format is counted in one way for ever."""
    return f"sim-v{description.format}"


@dataclass(frozen=True)
class _Formulas:
    """The printer of the formulas as C, in which the variable `x` is named `sim_value_x`."""

    description: Description
    text: Expressions

    def variable(self, name: str, dtype: str = "int32") -> Expr:
        self.text.define(var := tirx.Var(name, dtype), f"sim_value_{name}")
        return var

    def of_instruction(self, instruction: Instruction) -> str:
        dtypes = dict.fromkeys(("out", "a", "b"), instruction.output_dtype) | instruction.dtypes
        operands = (self.variable(name, dtype) for name, dtype in dtypes.items())
        return self.text.of(meaning.result_of(instruction, *operands))

    def of_transfer(self, direction: str, scaling: str) -> str:
        dtype = RowChip(self.description).product.dtypes["a"]
        scale, zero_point = self.variable("scale", "float32"), self.variable("zero_point")
        integers = [self.variable(name) for name in ("multiplier", "shift", "round_twice")]
        x = self.variable("x", dtype if direction == "load" else "int32")
        if direction == "load" and scaling == "float":
            return self.text.of(meaning.float_loaded(x, scale))
        if direction == "load":
            lift = self.variable("left_shift")
            return self.text.of(meaning.integer_loaded(x, zero_point, lift, *integers))
        is_float = scaling == "float"
        scaled = (
            meaning.float_scaled(x, scale) if is_float else meaning.integer_scaled(x, *integers)
        )
        bounds = self.variable("low"), self.variable("high")
        return self.text.of(meaning.stored(scaled, zero_point, *bounds, dtype))


def simulator_source(description: Description) -> str:
    helpers: set[tuple[str, str]] = set()
    printer = _Formulas(description, Expressions((), helpers))
    formulas = {each.function: printer.of_instruction(each) for each in description.instruction}
    for _, direction, call in description.dma.transfers() if description.dma else ():
        if call.scaling:
            formulas[call.function] = printer.of_transfer(direction, call.scaling)
    return render("sim.c", description, formulas=formulas, helpers=sorted(helpers))
