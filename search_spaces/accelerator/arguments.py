"""The C of a driver call's arguments: their types, and their values for a box or a tile."""

import functools
import operator
from collections.abc import Callable

from search_spaces.accelerator.c_expressions import c_type
from search_spaces.accelerator.calls import POOLING, DriverCall, Instruction, Transfer
from search_spaces.accelerator.description import Description, Direction
from search_spaces.accelerator.fields import Role
from search_spaces.accelerator.rows import OPERANDS, RowChip

_TYPES = {
    "handle": "void *",
    "base": "void *",
    "scale": "float ",
    **dict.fromkeys(("multipliers", "shifts"), "const int32_t *"),
    **dict.fromkeys(("multiplier", "zero_point", "low", "high"), "int32_t "),
}


def argument_types(description: Description, call: DriverCall) -> dict[str, str]:
    """The C type of each argument by its name, with those that are state."""
    types = dict(_TYPES)
    for _, owner in description.queued_calls():
        if isinstance(owner, Instruction) and owner is call and not description.memory:
            for name, dtype in owner.dtypes.items():
                types[name] = f"{'' if name == 'out' else 'const '}{c_type(dtype)} *"
    for _, direction, owner in description.dma.transfers() if description.dma else ():
        if call is owner or call is owner.config:
            types |= {"load": {"src": "const void *"}, "store": {"dst": "void *"}}.get(
                direction, {}
            )
    return {name: types.get(name, f"{description.host.integer_type} ") for name in call.names}


def prototype(description: Description, call: DriverCall) -> str:
    types, integer = argument_types(description, call), description.host.integer_type
    listed = (
        types[arg] + arg if isinstance(arg, str) else f"{integer} fixed{position}"
        for position, arg in enumerate(call.args)
    )
    result = "void *" if call is description.setup and description.uses_handle else "void "
    return f"{result}{call.function}({', '.join(listed) or 'void'})"


def address_unit(chip: RowChip, role: Role) -> int:
    """The bytes that one step of an on-chip address is."""
    return chip.row_bytes[role] if chip.description.memory_of(role).addresses == "rows" else 1


def stride_unit(chip: RowChip, role: Role) -> int:
    """The bytes that one step of an on-chip stride is."""
    return max(address_unit(chip, role), chip.sizes[role])


def vector_of(chip: RowChip, role: Role) -> int:
    """The elements that a DMA call counts as one."""
    return chip.lanes[role] if chip.dma.counts == "vectors" else 1


def select_mask(description: Description, call: Transfer) -> int:
    """The bits of an address that tell which of the call's memories it is in."""
    flags = (description.memory_of(role).flags.select for role in call.operands)
    return functools.reduce(operator.or_, flags)


def box_values(description: Description, direction: Direction, call: Transfer) -> dict[str, str]:
    """Each argument that a DMA call may have, as C that reads the `tuner_box` named `tuner_it`."""
    near, far = ("dst", "src") if direction == "load" else ("src", "dst")
    start = "@chip"
    if call.takes("pad_top"):
        start = "(@chip - (@top * @chip_stride + @left) * @size)"
    values = {
        near: start,
        far: f"({'const ' * (direction == 'load')}char *)@array + @offset * @size",
        f"{near}_stride": "@chip_stride",
        f"{near}_stride_bytes": "@chip_stride * @size",
        f"{far}_stride": "@row_stride",
        f"{far}_stride_bytes": "@row_stride * @size",
        "column_stride_bytes": "@column_stride * @size",
        "row_bytes": "@columns * @size",
        "element_bytes": "@size",
        **{name: f"@{name}" for name in ("rows", "columns", "column_stride", "memory", "offset")},
        **{f"pad_{side}": f"@{side}" for side in ("top", "bottom", "left", "right")},
    }
    if description.has_rows:
        values |= _row_values(RowChip(description), direction, call, values)
    return {name: value.replace("@", "tuner_it.") for name, value in values.items()}


def _row_values(
    chip: RowChip, direction: Direction, call: Transfer, plain: dict[str, str]
) -> dict[str, str]:
    def by_role(number: Callable[[Role], int], suffix: str = "") -> str:
        first, *others = (role for role in OPERANDS if role in call.operands)
        text = f"{number(first)}{suffix}"
        for role in [role for role in others if number(role) != number(first)]:
            text = f"(@role == TUNER_{role.upper()} ? {number(role)}{suffix} : {text})"
        return text

    near, far = ("dst", "src") if direction == "load" else ("src", "dst")
    memory_of, flags = chip.description.memory_of, chip.description.memory_of("output").flags
    address = f"(uint32_t)({plain[near]} / {by_role(lambda role: address_unit(chip, role))})"
    address += f" | {by_role(lambda role: memory_of(role).flags.select, 'u')}"
    if direction == "load" and "output" in call.operands:
        address += f" | (@adds ? {flags.accumulate}u : 0)"
    elif direction == "store":
        address += f" | (@narrow ? 0 : {flags.raw}u)"
    size, step = by_role(chip.sizes.__getitem__), by_role(lambda role: stride_unit(chip, role))
    vector = by_role(lambda role: vector_of(chip, role))
    counted = ("columns", "offset", "pad_left", "pad_right", f"{far}_stride")
    scalars = ("scale", "zero_point", "left_shift", "round_twice", "low", "high")
    values = {
        near: address,
        f"{near}_stride": f"@chip_stride * {size} / {step}",
        f"{near}_stride_bytes": f"@chip_stride * {size}",
        "tile_stride": f"@tile_stride / {step}",
        "tile_stride_bytes": "@tile_stride",
        "base": "(void *)(uintptr_t)@array",
        "accumulate": "@adds",
        "narrow": "@narrow",
        "relu": "@scaling->low == 0",
        **{name: f"{plain[name]} / {vector}" for name in counted if vector != "1"},
        **{name: f"@scaling->{name}" for name in scalars},
        **{name: f"@scaling->{name}s[0]" for name in ("multiplier", "shift")},
        **{name: f"@scaling->{name} + @channel" for name in ("multipliers", "shifts")},
        **{name: f"@pooling->{name}" for name in POOLING},
    }
    if direction == "move":
        select = memory_of("input").flags.select
        values["dst"] = f"(uint32_t)(@offset / {address_unit(chip, 'input')}) | {select}u"
    return values


def tile_values(chip: RowChip, call: Instruction) -> dict[str, str]:
    """Each argument that an instruction may have, as C. `tuner_out` and the like are in bytes."""
    values = {name: f"tuner_{name}" for name in ("rows", "columns", "depth", "new_weights")}
    values["accumulate"] = "tuner_adds"
    strides = {
        "input": "tuner_a_stride",
        "weight": chip.weight_pitch * chip.sizes["weight"],
        "output": chip.row_bytes["output"],
    }
    for role, name in OPERANDS.items():
        select = chip.description.memory_of(role).flags.select
        values[name] = f"(uint32_t)(tuner_{name} / {address_unit(chip, role)}) | {select}u"
        values[f"{name}_stride"] = f"{strides[role]} / {stride_unit(chip, role)}"
        values[f"{name}_stride_bytes"] = str(strides[role])
    if call.kind != "fill":
        flag = chip.description.memory_of("output").flags.accumulate
        values["out"] += f" | (tuner_adds ? {flag}u : 0)"
    return values
