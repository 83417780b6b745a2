"""The one way in which a kernel is given its arguments, run and checked, on any device."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeAlias, TypeVar

from search_spaces import ir
from search_spaces.program import Program
from tuner.system.faults import Fault

#: An array in a device's memory.
A = TypeVar("A")
#: `(arrays, calls) -> cost` calls a loaded function, and gives the mean seconds or cycles.
Runnable: TypeAlias = Callable[[Sequence[A], int], float]


@dataclass(frozen=True)
class Signature:
    """The arrays that a `Program`'s functions take. `prepared` has shapes and dtypes.

    A kernel that does only a `share` of the task's work is timed, but its outputs mean nothing.
    """

    kernel_inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    prepare_inputs: tuple[int, ...]
    prepared: tuple[tuple[tuple[int, ...], str], ...]
    share: float = 1.0

    @classmethod
    def of(cls, program: Program) -> "Signature":
        prepared = tuple((ir.shape_of(each), ir.dtype_of(each)) for each in program.prepared)
        return cls(program.kernel_inputs, program.outputs, program.prepare_inputs, prepared)


class ArrayState(enum.IntFlag):
    """The state of an array after a call. The values are also those of the remote harness."""

    WRITTEN_BEFORE_THE_START = 1
    WRITTEN_PAST_THE_END = 2
    UNCHANGED = 4
    AS_APPROVED = 8


class BoundArray(NamedTuple, Generic[A]):
    """An array as one argument of a call. `name` is for messages."""

    name: str
    array: A
    is_input: bool


@dataclass(frozen=True)
class CheckedKernel:
    """A kernel that has given the right result once, at the cost `first_cost`.

    `sample(n)` is the mean cost of n more calls. `recheck` raises Fault if they went wrong.
    """

    first_cost: float
    sample: Callable[[int], float]
    recheck: Callable[[], None]


class TaskArrays(ABC, Generic[A]):
    """A task's arrays on a device, by their positions among its parameters.

    A subclass says how the device's memory is reached. What makes a kernel wrong is decided here.
    """

    def __init__(
        self, arrays: Mapping[int, A], names: Mapping[int, str], *, updates_in_place: bool
    ) -> None:
        self.arrays, self._names, self._updates_in_place = arrays, names, updates_in_place

    @abstractmethod
    def allocate(self, shape: tuple[int, ...], dtype: str) -> A: ...

    @abstractmethod
    def poison_outputs(self) -> None:
        """Gives each output element a value that is wrong for it."""

    @abstractmethod
    def inspect(self, arguments: Sequence[BoundArray[A]]) -> list[ArrayState]:
        """Only an input needs to be reported as unchanged."""

    @abstractmethod
    def mismatch(self, error_factor: float) -> str | None:
        """One line on the first output that differs from the reference, or None."""

    def prepare(self, function: Runnable[A], signature: Signature) -> list[BoundArray[A]]:
        """Runs a program's `prepare`, and returns what it made for the kernel."""
        prepared = [
            BoundArray("a prepared buffer", self.allocate(shape, dtype), is_input=False)
            for shape, dtype in signature.prepared
        ]
        arguments = [*self._bind(signature.prepare_inputs, is_input=True), *prepared]
        function([each.array for each in arguments], 1)
        self._require_intact(arguments)
        return prepared

    def check(
        self,
        kernel: Runnable[A],
        signature: Signature,
        prepared: Sequence[BoundArray[A]],
        error_factor: float,
    ) -> CheckedKernel:
        """Runs the kernel once on poisoned outputs. Raises Fault if it is wrong."""
        arguments = [
            *self._bind(signature.kernel_inputs, is_input=True),
            *prepared,
            *self._bind(signature.outputs, is_input=False),
        ]
        arrays = [each.array for each in arguments]

        def require_right() -> None:
            self._require_intact(arguments)
            if signature.share == 1 and (text := self.mismatch(error_factor)):
                raise Fault("wrong", text)

        def recheck() -> None:
            if not self._updates_in_place:  # or each call gives another result
                require_right()

        self.poison_outputs()
        cost = kernel(arrays, 1)
        require_right()
        return CheckedKernel(cost, lambda calls: kernel(arrays, calls), recheck)

    def _bind(self, positions: Sequence[int], *, is_input: bool) -> list[BoundArray[A]]:
        return [BoundArray(self._names[i], self.arrays[i], is_input) for i in positions]

    def _require_intact(self, arguments: Sequence[BoundArray[A]]) -> None:
        found = list(zip(arguments, self.inspect(arguments), strict=True))
        for argument, state in found:
            if ArrayState.WRITTEN_BEFORE_THE_START in state:
                raise Fault("wrong", f"it wrote before the start of {argument.name}")
            if ArrayState.WRITTEN_PAST_THE_END in state:
                raise Fault("wrong", f"it wrote past the end of {argument.name}")
        for argument, state in found:
            if argument.is_input and ArrayState.UNCHANGED not in state:
                raise Fault("wrong", f"it changed its input, {argument.name}")
