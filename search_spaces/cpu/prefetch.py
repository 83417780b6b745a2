"""Fetches an operand's next panel while the tiles that share the present one are computed.

A panel is the weights of a tile's columns, or the data of its rows. Unless it is fetched ahead, its
first tile waits for memory, and the others leave memory idle. Requests are spread over the
reduction's steps, since a burst of them stalls the core as loads would.

    for panel:
        for tile:                        # marked with PREFETCH; in an image, lines and their tiles
            for step:
                prefetch the next few bytes of operand[panel + 1]
"""

import functools
import math
from typing import Any

import tvm_ffi
from tvm import tirx
from tvm.target import codegen

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, PrimFunc
from search_spaces.linear import Linear

PREFETCH = "tuner.prefetch"
#: Marks a slow loop over an input with how many elements ahead to fetch that and the result.
AHEAD = "tuner.prefetch_ahead"
_LINE_BYTES = 64
_READ, _INTO_L2, _DATA = 0, 2, 1


def insert_prefetches(func: PrimFunc) -> PrimFunc:
    """Adds prefetches to marked loops. It runs after flattening and before loop partitioning."""

    def visit(panels: Any) -> Any:
        if AHEAD in panels.annotations:
            return _with_next_block(panels, func)
        tiles = panels.body
        if not isinstance(tiles, tirx.For) or PREFETCH not in tiles.annotations:
            return panels
        return ir.replace_loop(panels, body=_with_prefetches(panels.loop_var, tiles))

    return ir.map_body(func, (tirx.For, visit))


def is_prefetch(value: Expr) -> bool:
    return ir.call_name(value) == "call_llvm_intrin" and int(value.args[0]) == _intrinsic_id()


@functools.cache
def _intrinsic_id() -> int:
    return int(codegen.llvm_lookup_intrinsic_id("llvm.prefetch"))


def _with_next_block(loop: Any, func: PrimFunc) -> Any:
    """Fetches the same place in a later block of each parameter that is as large as the input."""
    used = [load.source for load in ir.loads_in(func.body)]
    used += [store.buffer for store in ir.collect(func.body, tirx.BufferStore)]
    own = {each.buffer for each in ir.collect(func.body, tirx.AllocBuffer)}
    sizes = {buffer: ir.shape_of(buffer)[0] for buffer in used if buffer not in own}
    if not (loads := [load for load in ir.loads_in(loop) if load.source in sizes]):
        return loop
    load = max(loads, key=lambda each: sizes[each.source])
    inner = {each.loop_var: each.min for each in ir.collect(loop.body, tirx.For)}
    start, size = ir.substitute(load.indices[0], inner), sizes[load.source]
    line = _LINE_BYTES // ir.bytes_per_element(ir.dtype_of(load))
    ahead = int(loop.annotations[AHEAD])
    fetches = [
        _prefetch(buffer, tirx.min(start + (ahead + offset), size - 1))
        for buffer in sizes
        if sizes[buffer] == size
        for offset in range(0, min(Linear.of(start).coefficient(loop.loop_var), 4 * line), line)
    ]
    return ir.replace_loop(loop, body=ir.sequence([*fetches, loop.body]))


def _with_prefetches(panel: Expr, tiles: Any) -> Any:
    """Prefetches the longest run of memory that every tile reads and that moves with the panel."""
    loops = ir.collect(tiles, tirx.For)
    if not all(isinstance(loop.extent, tirx.IntImm) for loop in loops):
        return tiles
    runs = []
    for load in ir.loads_in(tiles.body):
        index, used = getattr(load.indices[0], "base", load.indices[0]), ir.variables_in(load)
        if panel in used and tiles.loop_var not in used:
            offset = Linear.of(index)
            size = 1 + sum(offset.coefficient(at.loop_var) * (int(at.extent) - 1) for at in loops)
            runs.append((size, load.source, index))
    if not runs:
        return tiles
    size, buffer, index = max(runs, key=lambda run: run[0])
    zero = tirx.const(0, ir.dtype_of(index))
    start = ir.substitute(index, {loop.loop_var: zero for loop in loops} | {panel: panel + 1})
    # From the inside out, as `collect` gives them.
    serial = [loop for loop in loops if loop.kind == tirx.ForKind.SERIAL]
    step = next((loop for loop in serial if loop.loop_var in ir.variables_in(index)), tiles)
    nest = [loop for loop in serial if any(map(step.same_as, ir.collect(loop, tirx.For)))]
    return _spread(buffer, start, size, nest[::-1])


def _spread(buffer: Buffer, start: Expr, size: int, nest: list[Any]) -> Any:
    """Gives each step of the innermost loop of `nest` an equal part of the run."""
    count = math.prod(int(loop.extent) for loop in nest)
    part, line = -(-size // count), _LINE_BYTES // ir.bytes_per_element(ir.dtype_of(buffer))
    # The last panel has no next one, and an address must stay inside its buffer.
    if (last_start := ir.shape_of(buffer)[0] - part * count) < 0:
        return nest[0]
    position = nest[0].loop_var
    for loop in nest[1:]:
        position = position * loop.extent + loop.loop_var
    first = tirx.min(start, last_start) + position * part
    fetches = [_prefetch(buffer, first + offset) for offset in range(0, part, line)]

    def visit(loop: Any) -> Any:
        if not loop.loop_var.same_as(nest[-1].loop_var):
            return loop
        return ir.replace_loop(loop, body=ir.sequence([*fetches, loop.body]))

    return tvm_ffi.structural_map(nest[0], (tirx.For, visit))


def _prefetch(buffer: Buffer, index: Expr) -> Any:
    address = tirx.address_of(tirx.BufferLoad(buffer, [index]))
    fetch = tirx.call_llvm_intrin("void", "llvm.prefetch", address, _READ, _INTO_L2, _DATA)
    return tirx.Evaluate(fetch)
