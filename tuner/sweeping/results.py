"""What a sweep has found, and which of its designs no other beats."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class DesignResult:
    """One design of a sweep. Without `cycles`, `error` says why.

    `target` is the name under which its results are stored. `kernels_of` names a design with less
    memory whose kernels are faster than those found for this one, which can run them as they are.
    """

    name: str
    values: Mapping[str, Any]
    target: str | None = None
    multipliers: int | None = None
    on_chip_bytes: int | None = None
    cycles: float | None = None
    on_front: bool = False
    kernels_of: str | None = None
    error: str | None = None

    @property
    def objectives(self) -> tuple[float, int, int] | None:
        if self.cycles is None or self.multipliers is None or self.on_chip_bytes is None:
            return None
        return self.cycles, self.multipliers, self.on_chip_bytes


@dataclass(frozen=True)
class SweepResult:
    """The designs that were tried, the cheapest first, out of the `grid_size` that there are."""

    designs: tuple[DesignResult, ...]
    grid_size: int

    @property
    def front(self) -> tuple[DesignResult, ...]:
        """The Pareto front of cycles, multipliers and on-chip bytes."""
        return tuple(design for design in self.designs if design.on_front)


def with_front(designs: Sequence[DesignResult]) -> tuple[DesignResult, ...]:
    """Marks each design that no other equals or beats in all three objectives and beats in one."""
    points = {each.objectives for each in designs if each.objectives}

    def is_on_front(ours: tuple[float, ...] | None) -> bool:
        return ours is not None and not any(
            all(a <= b for a, b in zip(theirs, ours, strict=True)) for theirs in points - {ours}
        )

    marked = (replace(each, on_front=is_on_front(each.objectives)) for each in designs)
    return tuple(
        sorted(marked, key=lambda d: (d.cycles is None, d.multipliers or 0, d.on_chip_bytes or 0))
    )
