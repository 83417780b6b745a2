"""An accelerator as a target."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm

from search_spaces.accelerator.c_source import CSource, generate_c
from search_spaces.accelerator.description import Description
from search_spaces.accelerator.host import HostSpace
from search_spaces.accelerator.intrinsics import register_intrinsics
from search_spaces.accelerator.layers.space import LayerSpace
from search_spaces.accelerator.reading import presets, read_description
from search_spaces.accelerator.tiled import ElementwiseSpace, TiledContractionSpace
from search_spaces.ir import PrimFunc
from search_spaces.space import SearchSpace

#: How the key of a description that equals no preset begins.
CUSTOM = "accelerator"


@dataclass(frozen=True, eq=False)
class AcceleratorTarget:
    """An accelerator, driven by one thread of a host that may be any processor."""

    description: Description
    threads = 1
    cpu = None
    architecture = None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AcceleratorTarget) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def key(self) -> str:
        digest = self.description.digest
        return f"{_preset_names().get(digest, CUSTOM)}-{digest}"

    @property
    def summary(self) -> str:
        instructions = [
            f"{each.op or each.kind} {'x'.join(map(str, each.shape))} "
            f"{each.dtypes.get('a', each.output_dtype)}"
            for each in self.description.instructions
        ]
        memories = [
            f"{name} {memory.size / 1024:g} KiB" for name, memory in self.description.memory.items()
        ]
        return f"{self.key}: {', '.join(instructions)}; {', '.join(memories) or 'in main memory'}"

    @property
    def accelerator(self) -> Description:
        return self.description

    @property
    def driver_source(self) -> str | None:
        """The real driver that is shipped beside a preset, if this is one that has it."""
        name = _preset_names().get(self.description.digest)
        file = presets()[name].with_suffix(".c") if name else None
        return file.read_text() if file and file.is_file() else None

    @property
    def tvm_target(self) -> Any:
        return tvm.target.Target("c")

    def spaces(self) -> Sequence[type[SearchSpace]]:
        if self.description.has_rows:
            return [LayerSpace, HostSpace]
        return [TiledContractionSpace, ElementwiseSpace, HostSpace]

    def register_intrinsics(self) -> None:
        if not self.description.has_rows:
            register_intrinsics(self.description)

    def lower(self, func: PrimFunc) -> PrimFunc:
        """The C printer reads scheduled functions as they are."""
        return func

    def build(self, functions: Mapping[str, PrimFunc]) -> CSource:
        return generate_c(self.description, functions)


@functools.cache
def _preset_names() -> dict[str, str]:
    return {read_description(path).digest: name for name, path in presets().items()}
