"""The checks that tell the two formats apart, and that a description of format 2 must pass."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from search_spaces.accelerator.calls import POOLING, ROW_ARGUMENTS, Transfer
from search_spaces.accelerator.fields import Mistake, Table
from search_spaces.accelerator.rows import OPERANDS, RowChip

if TYPE_CHECKING:
    from search_spaces.accelerator.description import Description

_ROW_KEYS = {
    *("setup", "row_bytes", "addresses", "flags", "counts", "granule", "broadcasts", "move"),
    *("max_pool", "max_pool_extent", "pool_fill", "commands", "config", "tile_stride"),
    *("tracks_hazards", "cycles_per_operation", "cycles_per_command"),
}
#: Arguments that mean nothing without each other.
_TOGETHER = (("multiplier", "shift"), ("multipliers", "shifts"), ("low", "high"), POOLING)
_OF_SCALING = ("narrow", "zero_point", "relu", "low", "pool_size")
_OF_INTEGERS = ("round_twice", "left_shift")


def check_no_rows(description: "Description") -> None:
    fix = "only format 2 has this; write format = 2 at the top of the file"
    for key, table in _tables(description):
        if found := sorted(table.model_fields_set & _ROW_KEYS):
            raise Mistake(f"{key}.{found[0]}".lstrip("."), fix)
    of_transfers = set(itertools.chain(*ROW_ARGUMENTS.values()))
    for key, call in description.calls():
        newer = {"handle", "new_weights", *(of_transfers if isinstance(call, Transfer) else ())}
        if found := sorted(filter(call.takes, newer)):
            raise Mistake(f"{key}.args", f"{found[0]!r}: {fix}")


def check_rows(description: "Description") -> None:
    if description.dma is None or description.fence is None:
        raise Mistake("memory", "format 2 needs on-chip memories; add them, or write format = 1")
    if "cycles_per_element" in description.host.model_fields_set:
        raise Mistake("host.cycles_per_element", "format 2 counts cycles_per_operation; use that")
    if description.uses_handle and description.setup is None:
        raise Mistake("setup", "a call takes 'handle'; add the call that returns it")
    if not description.dma.contiguous_rows:
        raise Mistake("dma.contiguous_rows", "format 2 moves only contiguous rows; remove it")
    if description.fence.tracks_hazards and description.fence.takes("waiter"):
        raise Mistake("fence.args", "with tracks_hazards only the host waits; remove the queues")
    kinds = sorted(each.kind.replace("gemm", "dot") for each in description.instruction)
    if kinds not in (["dot"], ["dot", "fill"]):
        raise Mistake("instruction", "format 2 takes one gemm or dot, and at most one fill")
    chip = RowChip(description)
    _check_instructions(chip)
    _check_memories(chip)
    for key, direction, call in description.dma.transfers():
        _check_transfer(chip, f"dma.{key}", direction, call)
        _check_scaling(chip, f"dma.{key}", direction, call)
    for role in ("input", "weight"):
        if (count := len(description.dma.serving("load", role))) != 1:
            raise Mistake("dma.load", f"{count} calls move {role!r}; put it in the operands of one")
    for direction in ("load", "store"):
        scales = [bool(call.scaling) for call in description.dma.serving(direction, "output")]
        if len(set(scales)) < len(scales):
            raise Mistake(f"dma.{direction}", "two calls move 'output' in the same way; keep one")


def _tables(table: Table, key: str = "") -> Iterator[tuple[str, Table]]:
    yield key, table
    for name, value in table:
        parts = {"": value}
        if isinstance(value, list):
            parts = {f"[{i}]": each for i, each in enumerate(value)}
        elif isinstance(value, dict):
            parts = {f".{label}": each for label, each in value.items()}
        for ending, part in parts.items():
            if isinstance(part, Table):
                yield from _tables(part, f"{key}.{name}{ending}".lstrip("."))


def _check_instructions(chip: RowChip) -> None:
    for number, each in enumerate(chip.description.instruction):
        key = f"instruction[{number}]"
        if each.kind == "fill":
            if (each.shape[1], each.output_dtype) != (chip.columns, chip.product.output_dtype):
                fix = f"give [rows, {chip.columns}] and {chip.product.output_dtype}"
                raise Mistake(f"{key}.shape", f"a fill clears whole rows of sums; {fix}")
            continue
        if each.reads != ["input", "weight"]:
            raise Mistake(f"{key}.reads", "format 2 multiplies inputs by weights; remove it")
        needed = ["rows"] * (chip.height > 1) + ["a_stride"] * (chip.window[0] > 1)
        if missing := [name for name in needed if not each.takes(name)]:
            raise Mistake(f"{key}.args", f"its shape needs {missing[0]!r}; add it")
        spare = ["a_plane_stride", "b_plane_stride", *["b_stride"] * (each.kind == "dot")]
        if found := list(filter(each.takes, spare)):
            raise Mistake(f"{key}.args", f"channels lie along a row here; remove {found[0]!r}")
        if not chip.chooses_to_add(each) and chip.fill is None:
            fix = "add 'accumulate', that flag of their memory, or a fill instruction"
            raise Mistake(f"{key}.args", f"nothing clears its sums; {fix}")


def _check_memories(chip: RowChip) -> None:
    description = chip.description
    rows = {"input": chip.window[0] * chip.window[1], "weight": chip.weight_rows, "output": 1}
    for name, memory in description.memory.items():
        key, row = f"memory.{name}", chip.row_bytes_of(name)
        if "output" in memory.holds and len(set(memory.holds)) > 1:
            raise Mistake(f"{key}.holds", "format 2 keeps sums apart; give 'output' its own memory")
        for role in memory.holds:
            if row < (line := chip.widths[role] * chip.sizes[role]) or row % chip.sizes[role]:
                text = f"a line of the {role}'s tile has {line} bytes; give that or a multiple"
                raise Mistake(f"{key}.row_bytes", text)
            moved = row if role == "weight" else line
            if moved % chip.granule(role):
                at_fault = "dma.counts" if row % chip.granule(role) == 0 else "dma.granule"
                raise Mistake(at_fault, f"the {role} moves in lines of {moved} bytes; allow those")
        if memory.size < (needed := row * sum(rows[role] for role in set(memory.holds))):
            raise Mistake(f"{key}.size", f"one call needs {needed:,} bytes of it; give more")
        if row % memory.alignment:
            raise Mistake(f"{key}.alignment", f"buffers start at any row of {row} bytes; remove it")
        flags = [bits for bits in dict(memory.flags).values() if bits]
        highest = memory.size // (row if memory.addresses == "rows" else 1) - 1
        if sum(flags) != memory.flags.mask or any(bits & -bits <= highest for bits in flags):
            text = f"give each flag bits of its own, above the highest address, {highest:#x}"
            raise Mistake(f"{key}.flags", text)
        if (memory.flags.accumulate or memory.flags.raw) and "output" not in memory.holds:
            raise Mistake(f"{key}.flags", "only the memory of the sums can accumulate or be raw")
        if memory.flags.mask >= 2**31 and description.host.integer_type in ("int", "int32_t"):
            raise Mistake("host.integer_type", f"{key}.flags need 32 bits; give uint32_t")


def _check_transfer(chip: RowChip, key: str, direction: str, call: Transfer) -> None:
    description, roles = chip.description, [role for role in OPERANDS if role in call.operands]
    if direction != "load" and roles != ["output"]:
        raise Mistake(f"{key}.operands", f"format 2 can {direction} only ['output']; give that")
    memories = {description.memory_name(role): description.memory_of(role) for role in roles}
    marks = {m.id if call.takes("memory") else m.flags.select for m in memories.values()}
    if len(marks) < len(memories):
        fix = "add 'memory' and give each an id, or give each a select flag, or a call"
        raise Mistake(f"{key}.args", f"it serves {' and '.join(memories)}; {fix}")
    if len({(description.memory_name(role), chip.sizes[role]) for role in roles}) > len(memories):
        raise Mistake(f"{key}.operands", "its elements differ in size; give each operand a call")
    if call.tile_stride and call.takes("tile_stride"):
        raise Mistake(f"{key}.tile_stride", "it is an argument too; keep one")
    on_chip = {"load": ["dst_stride"], "store": ["src_stride"]}.get(direction)
    if call.cuts_tiles and (on_chip is None or any(map(call.takes, [*on_chip, "pad_top"]))):
        raise Mistake(f"{key}.args", "a call that cuts tiles has no padding or on-chip stride")
    if on_chip is None and (call.takes("dst_stride") or call.takes("src_stride")):
        raise Mistake(f"{key}.args", "a move takes consecutive rows; remove its strides")
    widest = max(chip.row_bytes[role] for role in roles)
    if (chip.dma.max_row_bytes or widest) % widest:
        raise Mistake("dma.max_row_bytes", f"an on-chip row has {widest} bytes; give a multiple")


def _check_scaling(chip: RowChip, key: str, direction: str, call: Transfer) -> None:
    key = f"{key}.args"
    for group in _TOGETHER:
        given, missing = ([n for n in group if call.takes(n) == is_it] for is_it in (True, False))
        if given and missing:
            raise Mistake(key, f"{given[0]!r} needs {missing[0]!r}; add it")
    if sum(map(call.takes, ("scale", "multiplier", "multipliers"))) > 1:
        raise Mistake(key, "it scales in two ways; keep 'scale', 'multiplier' or 'multipliers'")
    idle = {None: (*_OF_SCALING, *_OF_INTEGERS), "float": _OF_INTEGERS, "integer": ()}[call.scaling]
    idle += ("zero_point",) * (direction == "load" and call.scaling == "float")
    if found := list(filter(call.takes, idle)):
        needed = "'multiplier'" if call.scaling else "'scale' or 'multiplier'"
        raise Mistake(key, f"{found[0]!r} means nothing without {needed}; remove it or add that")
    if direction == "move":
        store = chip.narrow_store
        names = [name for name in ROW_ARGUMENTS["move"] if name != "narrow"]
        if not store or list(filter(call.takes, names)) != list(filter(store.takes, names)):
            raise Mistake(key, "a move requantizes as a store does; give both the same arguments")
    if call.scaling is None:
        return
    if "output" not in call.operands or (len(set(call.operands)) > 1 and not call.takes("narrow")):
        raise Mistake(key, "only sums are scaled; give the call 'narrow', or only ['output']")
    if chip.sizes["input"] != 1 or chip.product.output_dtype != "int32":
        raise Mistake(key, "scaling is between 8-bit inputs and int32 sums; remove it")
    if chip.dma.counts == "vectors":
        raise Mistake("dma.counts", "a call that scales counts elements; give dma.granule instead")
    if call.takes("relu") and call.takes("low"):
        raise Mistake(key, "'low' does what 'relu' does; keep one")
