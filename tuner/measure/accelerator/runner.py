"""What the worker of an accelerator's device does: it checks kernels, and counts or times them."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tuner.checking.arrays import GuardedArray
from tuner.measure import timing
from tuner.measure.accelerator.library import Library
from tuner.measure.comparing import interleave
from tuner.measure.device import Executable, Job, Timings
from tuner.measure.reference_data import KEPT_TASK_BYTES, WorkedExample
from tuner.system.faults import Fault
from tuner.system.recent import Recent

_Named: TypeAlias = list[tuple[str, GuardedArray]]
_examples: Recent[Job, WorkedExample] = Recent(KEPT_TASK_BYTES, lambda example: example.bytes)


def set_up(job: Job) -> None:
    """Draws the inputs and computes the reference."""
    _example(job)


def measure(job: Job, executable: Executable, best: float | None, simulated: bool) -> Timings:
    sample, first = _checked(job, executable)
    return (first,) if simulated else timing.time_candidate(sample, first, best)


def compare(job: Job, executables: list[Executable], seconds: float) -> list[Timings]:
    """Times executables that have passed their check, in interleaved rounds."""
    checked = {each: _checked(job, each) for each in executables}
    rounds = interleave(
        executables, seconds, lambda each, share: timing.time_round(*checked[each], share)
    )
    return [rounds[each] for each in executables]


def _example(job: Job) -> WorkedExample:
    return _examples.get(job) or _examples.put(job, WorkedExample(job))


def _checked(job: Job, executable: Executable) -> tuple[Callable[[int], float], float]:
    """A function from a number of calls to the cost of one, and the cost of the checked call."""
    example, signature = _example(job), executable.signature
    arrays = {i: GuardedArray.holding(each) for i, each in example.before_the_call.items()}

    def named(positions: Sequence[int]) -> _Named:
        return [(example.names[i], arrays[i]) for i in positions]

    prepared = [("a prepared buffer", GuardedArray(*each)) for each in signature.prepared]
    if executable.prepare is not None:
        arguments = [*named(signature.prepare_inputs), *prepared]
        _run_inside(Library(executable.prepare.code), "prepare", arguments)
    library = Library(executable.kernel.code)
    arguments = [*named(signature.kernel_inputs), *prepared, *named(signature.outputs)]
    first = _run_inside(library, "kernel", arguments)
    for i in signature.kernel_inputs:
        if not arrays[i].holds(example.inputs[i]):
            raise Fault("wrong", f"it changed its input, {example.names[i]}")
    outputs = {i: arrays[i].array for i in signature.outputs}
    if text := example.expected.mismatch(outputs, error_factor=executable.error_factor):
        raise Fault("wrong", text)
    return lambda calls: library.cost("kernel", [a.tensor for _, a in arguments], calls), first


def _run_inside(library: Library, function: str, arguments: _Named) -> float:
    cost = library.cost(function, [array.tensor for _, array in arguments])
    for name, array in arguments:
        if side := array.breach():
            raise Fault("wrong", f"it wrote {side} of {name}")
    return cost
