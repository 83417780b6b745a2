"""Checks kernels on arrays in this process's memory."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from search_spaces.program import Program
from tuner.checking.arrays import GuardedArray
from tuner.checking.error_bounds import Array
from tuner.checking.kernel_check import ArrayState, BoundArray, Runnable, Signature, TaskArrays
from tuner.checking.reference import Expected

#: Any but the seed of tuning, so that a schedule which was right by luck is tried anew.
RECHECK_SEED = 0x0E7907
_NO_OUTPUTS = Expected({}, lambda _: [])


class HostArrays(TaskArrays[GuardedArray]):
    """A task's arrays in this process, and the outputs that are expected of them."""

    def __init__(
        self,
        inputs: Mapping[int, Array],
        expected: Expected = _NO_OUTPUTS,
        names: Mapping[int, str] | None = None,
    ) -> None:
        values = {**inputs, **expected.poison}
        super().__init__(
            {i: GuardedArray.holding(each) for i, each in values.items()},
            names or {i: f"argument {i}" for i in values},
            updates_in_place=bool(inputs.keys() & expected.poison.keys()),
        )
        self.expected = expected

    @property
    def outputs(self) -> dict[int, Array]:
        return {i: self.arrays[i].array for i in self.expected.poison}

    def allocate(self, shape: tuple[int, ...], dtype: str) -> GuardedArray:
        return GuardedArray(shape, dtype)

    def poison_outputs(self) -> None:
        for i, poison in self.expected.poison.items():
            self.arrays[i].array[...] = poison

    def inspect(self, arguments: Sequence[BoundArray[GuardedArray]]) -> list[ArrayState]:
        return [
            each.array.breach() | ArrayState.UNCHANGED
            if each.is_input and each.array.is_unchanged()
            else each.array.breach()
            for each in arguments
        ]

    def mismatch(self, error_factor: float) -> str | None:
        return self.expected.mismatch(self.outputs, error_factor=error_factor)


def run_prepare(program: Program, prepare: Any, constants: Sequence[Array]) -> list[Array]:
    """What the built function `prepare` makes of the program's constants. Raises Fault."""
    arrays = HostArrays(dict(zip(program.prepare_inputs, constants, strict=True)))
    return [each.array.array for each in arrays.prepare(_untimed(prepare), Signature.of(program))]


def check_program(
    program: Program,
    function_named: Callable[[str], Any],
    inputs: Mapping[int, Array],
    expected: Expected,
    error_factor: float = 1.0,
) -> dict[int, Array]:
    """Runs a built program once, and returns its outputs. Raises Fault if it is wrong.

    `function_named` gives its `prepare` or `kernel` as a function of TVM's tensors.
    """
    arrays, signature = HostArrays(inputs, expected), Signature.of(program)
    made = arrays.prepare(_untimed(function_named("prepare")), signature) if program.prepare else []
    # With copies to compare, a write to a prepared buffer shows too.
    prepared = [BoundArray(a.name, GuardedArray.holding(a.array.array), True) for a in made]
    arrays.check(_untimed(function_named("kernel")), signature, prepared, error_factor)
    return arrays.outputs


def _untimed(function: Any) -> Runnable[GuardedArray]:
    def run(arrays: Sequence[GuardedArray], calls: int) -> float:
        for _ in range(calls):
            function(*(each.tensor for each in arrays))
        return 0.0

    return run
