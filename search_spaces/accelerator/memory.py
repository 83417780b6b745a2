"""Gives on-chip buffers their addresses. The spaces' checks and the lowering both use it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from search_spaces.accelerator.calls import Instruction
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.fields import Role, round_up
from search_spaces.errors import Rejected


@dataclass(frozen=True)
class Request:
    """A request for on-chip room for `slots` copies of a buffer, which are used alternately."""

    role: Role
    elements: int
    element_bytes: int
    slots: int


@dataclass(frozen=True)
class Allocation:
    """The on-chip addresses of a buffer: `slots` copies of `slot_bytes` each, from `start`."""

    start: int
    slot_bytes: int
    slots: int


def plan_memory(description: Description, requests: Sequence[Request]) -> list[Allocation]:
    """Allocates buffers that are all in use at once. Raises Rejected if a memory is full."""
    ends = dict.fromkeys(description.memory, 0)
    placements = {}
    # Wide elements first, so that the order of the requests does not change the room they take.
    for number, request in sorted(enumerate(requests), key=lambda each: -each[1].element_bytes):
        name = description.memory_name(request.role)
        alignment = math.lcm(description.memory[name].alignment, request.element_bytes)
        size = round_up(request.elements * request.element_bytes, alignment)
        placements[number] = Allocation(round_up(ends[name], alignment), size, request.slots)
        ends[name] = placements[number].start + size * request.slots
    for name, end in ends.items():
        if end > (size := description.memory[name].size):
            raise Rejected(f"it needs {end:,} bytes of memory {name}, which has {size:,}")
    return [placements[number] for number in range(len(requests))]


def cleared_elements(elements: int, fill: Instruction | None) -> int:
    """The size of an accumulator buffer, rounded up to the whole calls that clear it."""
    if fill is None:
        return elements
    return round_up(elements, fill.shape[1] if fill.takes("rows") else math.prod(fill.shape))
