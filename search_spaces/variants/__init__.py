"""Named, versioned rewrites of a task, for what no schedule primitive can say.

A variant has the task's inputs and outputs. Stored trials name it, so a released version never
changes and never leaves this table. Its code is frozen in a package of its own, such as `v1`.
"""

import pkgutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from search_spaces.errors import ReplayError
from search_spaces.ir import PrimFunc
from search_spaces.task import Task


@dataclass(frozen=True)
class Variant:
    """The rewrite of a task that a trace starts from, as a stored trial names it.

    `args` are JSON values. Together with the task, they decide the rewritten function.
    """

    name: str = "direct"
    version: int = 1
    args: Mapping[str, Any] = field(default_factory=dict)

    def apply(self, task: Task) -> PrimFunc:
        return pkgutil.resolve_name(self._rewrite.function)(task, **self.args)

    @property
    def error_factor(self) -> float:
        """How many times the task's own bound its rounding error may be."""
        return self._rewrite.error_factor

    @property
    def _rewrite(self) -> "Rewrite":
        if (self.name, self.version) not in REWRITES:
            raise ReplayError(
                f"variant {self.name} {self.version} is unknown; upgrade schedule-tuner"
            )
        return REWRITES[self.name, self.version]


@dataclass(frozen=True)
class Rewrite:
    """The code of one version of a variant.

    `function` names a `(task, **args) -> PrimFunc`, which is imported when first needed.
    """

    function: str
    error_factor: float = 1.0


DIRECT = Variant()
REWRITES = {
    ("direct", 1): Rewrite("search_spaces.variants:unchanged"),
    ("copied_operand", 1): Rewrite("search_spaces.variants.v1.operands:copy_operand"),
    ("u8_offset", 1): Rewrite("search_spaces.variants.v1.operands:group_operands"),
    ("winograd", 1): Rewrite("search_spaces.variants.v1.winograd:rewrite", error_factor=16.0),
    ("dot_groups", 1): Rewrite("search_spaces.variants.v1.operands:group_operands"),
    ("accelerator_tiles", 1): Rewrite("search_spaces.variants.v1.tiles:rewrite"),
    ("narrow_weights", 1): Rewrite("search_spaces.variants.narrow.rewrite:rewrite", 2.0),
}


def unchanged(task: Task) -> PrimFunc:
    return task.func
