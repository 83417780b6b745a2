"""How a kernel uses an accelerator: how full its memories are, and how busy its queues."""

import ctypes
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm import s_tir

from search_spaces import ir
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.layers.printing import plans_of
from search_spaces.accelerator.layers.rewrite import is_chip_block
from search_spaces.accelerator.nests import read_nest, role_of
from search_spaces.accelerator.rows import RowChip
from search_spaces.accelerator.simulator import simulator_source
from search_spaces.ir import PrimFunc
from tuner.checking.arrays import GuardedArray
from tuner.measure.accelerator.toolchain import LINK_OPTIONS, library_sources
from tuner.report.templating import render
from tuner.system.compiler import compile_files, find_compiler
from tuner.system.loader import SharedObject

_QUEUES = ("load", "compute", "store", "host")


@dataclass(frozen=True)
class AcceleratorUse:
    """A kernel's use of an accelerator's memories and queues.

    `memories` has the bytes used and the size of each. `busy` has shares of `cycles`.
    """

    memories: Mapping[str, tuple[int, int]]
    busy: Mapping[str, float]
    cycles: float


def peak_per_cycle(description: Description) -> float | None:
    """Operations of the fastest instruction that multiplies, a multiply-add counting as two."""
    return description.peak_products and 2 * description.peak_products


def accelerator_use(description: Description, kernel: PrimFunc) -> AcceleratorUse:
    """Compiles and runs C, so it belongs in a worker."""
    *busy, cycles = _simulate(description, kernel)
    shares = {queue: each / max(cycles, 1) for queue, each in zip(_QUEUES, busy, strict=True)}
    return AcceleratorUse(_memories(description, kernel), shares, cycles)


def _memories(description: Description, kernel: PrimFunc) -> dict[str, tuple[int, int]]:
    def is_on_chip(statement: Any) -> bool:
        return any(ir.is_buffer(var) and role_of(var) for var in ir.variables_in(statement))

    used = dict.fromkeys(description.memory, 0)
    body = kernel.body.block.body if isinstance(kernel.body, s_tir.SBlockRealize) else kernel.body
    for statement in filter(is_chip_block, ir.statements_of(body)):
        for plan in plans_of(RowChip(description), statement.block):
            used = {name: max(used[name], size) for name, size in plan.used_bytes().items()}
    for on_chip, nests in itertools.groupby(ir.statements_of(body), is_on_chip):
        for buffer in read_nest(description, list(nests)).buffers.values() if on_chip else ():
            name, place = description.memory_name(buffer.role), buffer.placement
            used[name] = max(used[name], place.start + place.slots * place.slot_bytes)
    return {name: (used[name], memory.size) for name, memory in description.memory.items()}


def _simulate(description: Description, kernel: PrimFunc) -> list[float]:
    files = library_sources(description, {"kernel": kernel}) | {
        "profile.c": render("profile.c"),
        "sim.c": simulator_source(description),
    }
    command = [*find_compiler(None, None), "-O1", "-fPIC", *LINK_OPTIONS, "profile.c", "-lm"]
    library = SharedObject(compile_files(command, files))
    arrays = [GuardedArray(ir.shape_of(each), ir.dtype_of(each)).array for each in kernel.params]
    for array in arrays:
        array[...] = 0  # an input may hold indices
    pointers = (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
    cycles = (ctypes.c_double * (len(_QUEUES) + 1))()
    library.symbols.profile_kernel(pointers, cycles)
    return list(cycles)
