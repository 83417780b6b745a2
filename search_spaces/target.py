"""What the spaces and the tuning loop need to know of any hardware."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from search_spaces.ir import PrimFunc

if TYPE_CHECKING:
    from search_spaces.accelerator.description import Description
    from search_spaces.cpu.hardware import Cpu
    from search_spaces.space import SearchSpace


class Target(Protocol):
    """The hardware that kernels are made for: a CPU or an accelerator.

    A target is a frozen value that can be pickled, since workers get a copy.
    """

    @property
    def key(self) -> str:
        """The resolved name under which results are stored."""

    @property
    def threads(self) -> int: ...

    @property
    def summary(self) -> str:
        """One line with the facts that the spaces are built from."""

    @property
    def cpu(self) -> "Cpu | None":
        """The processor that gets machine code. None if the kernels are C for any processor."""

    @property
    def accelerator(self) -> "Description | None":
        """The accelerator that the kernels call, which a simulator can stand in for."""

    @property
    def architecture(self) -> str | None:
        """What a C compiler must compile for, such as aarch64. None if any will do."""

    @property
    def tvm_target(self) -> Any:
        """The nearest `tvm.target.Target`."""

    def spaces(self) -> Sequence[type["SearchSpace"]]:
        """The spaces for this hardware. A task gets the first that applies."""

    def register_intrinsics(self) -> None:
        """Makes the intrinsics that traces name known to TVM in this process."""

    def lower(self, func: PrimFunc) -> PrimFunc:
        """A scheduled function as `build` hands it to the code generator."""

    def build(self, functions: Mapping[str, PrimFunc]) -> Any:
        """Lowers and compiles scheduled functions. Measuring and export both come through here."""
