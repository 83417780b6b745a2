"""Plans one block of memory for values that live for a known run of steps."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True)
class Lifetime:
    """A block of `size` bytes that is needed from step `first` to step `last`, both included."""

    size: int
    first: int
    last: int


@dataclass(frozen=True)
class Arena(Generic[Key]):
    """One allocation of `size` bytes, with the offset of each block in it."""

    offsets: Mapping[Key, int]
    size: int


def plan_arena(values: Mapping[Key, Lifetime], alignment: int) -> Arena[Key]:
    """Largest first, each at the lowest offset that is free for as long as it lives."""
    offsets: dict[Key, int] = {}
    for key, value in sorted(values.items(), key=lambda item: -item[1].size):
        taken = sorted(
            (start, start + values[other].size)
            for other, start in offsets.items()
            if values[other].first <= value.last and value.first <= values[other].last
        )
        offset = 0
        for start, end in taken:
            if offset + value.size <= start:
                break
            offset = max(offset, round_up(end, alignment))
        offsets[key] = offset
    size = max((offsets[key] + value.size for key, value in values.items()), default=0)
    return Arena(offsets, round_up(size, alignment))


def round_up(size: int, alignment: int) -> int:
    return -(-size // alignment) * alignment
