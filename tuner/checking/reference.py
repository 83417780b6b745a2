"""The right result of a task, and how far from it a correct kernel may be."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tvm
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.cpu.hardware import host_cpu
from search_spaces.task import Task
from tuner.checking.arrays import GuardedArray
from tuner.checking.error_bounds import (
    Array,
    BoundedValue,
    distance,
    is_float,
    numpy_type,
    widened,
)
from tuner.checking.evaluator import evaluate, sum_error
from tuner.checking.inputs import make_inputs
from tuner.errors import ScheduleError
from tuner.graph.evaluator import NotEvaluable
from tuner.graph.memory import require_bytes
from tuner.system import workers
from tuner.system.faults import Fault
from tuner.system.limits import Limits, Stop

__all__ = ["Expected", "count_operations", "expect", "make_inputs", "require_memory"]


@dataclass(frozen=True)
class Expected:
    """A task's right outputs, with their error bounds for any error factor.

    `poison` is what each output must hold before the call, so that an unwritten part shows.
    """

    poison: Mapping[int, Array]
    estimates: Callable[[float], Mapping[int, BoundedValue]]

    def mismatch(self, outputs: Mapping[int, Array], *, error_factor: float = 1.0) -> str | None:
        """One line on the first output that is wrong, or None if all are right."""
        for i, wanted in self.estimates(error_factor).items():
            got, poison = np.asarray(outputs[i]), self.poison[i]
            name = "the output" if len(self.poison) == 1 else f"output {list(self.poison).index(i)}"
            if (got.shape, got.dtype) != (poison.shape, poison.dtype):
                found, right = (f"{each.dtype}{list(each.shape)}" for each in (got, poison))
                return f"{name} is {found}, not {right}"
            got = widened(got, str(got.dtype))
            with np.errstate(all="ignore"):
                if wanted.error is not None:
                    wrong = distance(got, wanted.value) > wanted.error
                else:
                    wrong = (got != wanted.value) & ((got == got) | (wanted.value == wanted.value))
            if wrong.any():
                return _describe(name, wrong, got, wanted, widened(poison, str(poison.dtype)))
        return None


def expect(task: Task, inputs: Mapping[int, Array]) -> Expected:
    """Raises ScheduleError if the untuned function is needed as the reference, and fails."""
    estimates = functools.lru_cache(4)(functools.partial(evaluate, task, inputs))
    try:
        found = estimates(1.0)
    except NotEvaluable:
        return _from_untuned_build(task, inputs)
    dtypes = {i: ir.dtype_of(task.func.params[i]) for i in found}
    return Expected({i: _unlike(found[i].value, dtypes[i]) for i in found}, estimates)


def require_memory(task: Task, what: str = "this workload") -> None:
    """Raises InputError if measuring the task needs more memory than this machine has."""
    blocks = ir.collect(task.func.body, s_tir.SBlock)
    computed = [buffer for block in blocks for buffer in block.alloc_buffers]
    computed += [task.func.params[i] for i in task.outputs]
    # An input is held as drawn, as given to the kernel and as prepared. A result is also held in
    # float64, with its error bound and the temporaries of the comparison.
    needed = sum(_bytes(task.func.params[i], 3, 0) for i in task.inputs)
    needed += sum(_bytes(buffer, 2, 32) for buffer in computed)
    require_bytes(what, needed, "to be checked")


def count_operations(task: Task) -> int:
    """Roughly how many stores the untuned function makes."""
    elements = sum(math.prod(ir.shape_of(param)) for param in task.func.params)
    return max(ir.count_stores(task.func.body), elements)


def _bytes(buffer: Any, copies: int, extra_per_element: int) -> int:
    if not all(isinstance(extent, tirx.IntImm) for extent in buffer.shape):
        return 0
    itemsize = ir.bytes_per_element(ir.dtype_of(buffer))
    return math.prod(ir.shape_of(buffer)) * (copies * itemsize + extra_per_element)


def _unlike(value: Array, dtype: str) -> Array:
    other = np.where(np.isnan(value), 1, np.nan) if is_float(dtype) else np.invert(value)
    return np.asarray(other).astype(numpy_type(dtype))


def _describe(name: str, wrong: Array, got: Array, wanted: BoundedValue, poison: Array) -> str:
    at = tuple(int(i) for i in np.unravel_index(np.argmax(wrong), wrong.shape))
    style = ".7g" if is_float(got.dtype) else ""
    bound = "" if wanted.error is None else f" within {wanted.error[at]:.2g}"
    unwritten = np.array_equal(got[at], poison[at], equal_nan=True)
    return (
        f"{int(wrong.sum()):,} of {wrong.size:,} elements of {name} are wrong; at {list(at)} "
        f"got {got[at]:{style}}{' (as before the call)' if unwritten else ''}, "
        f"wanted {wanted.value[at]:{style}}{bound}"
    )


def _from_untuned_build(task: Task, inputs: Mapping[int, Array]) -> Expected:
    poison = {}
    for i in task.outputs:
        shape, dtype = ir.shape_of(task.func.params[i]), ir.dtype_of(task.func.params[i])
        blank = np.full(shape, np.nan if is_float(dtype) else 0x5A, numpy_type(dtype))
        poison[i] = inputs.get(i, blank)
    operations = count_operations(task)
    if workers.in_worker():
        results = _run_untuned(task, {**inputs, **poison})
    else:
        with workers.Worker() as worker:
            seconds = Limits().reference(operations)
            try:
                results = worker.call(seconds, Stop(), _run_untuned, task, {**inputs, **poison})
            except Fault as fault:
                raise ScheduleError(f"the untuned function {fault}; make it run first") from None
    length = max(16, operations // sum(result.size for result in results.values()))

    def estimate(result: Array, slack: float) -> BoundedValue:
        value = widened(result, str(result.dtype))
        if not is_float(result.dtype):
            return BoundedValue(value)
        size = np.where(np.isfinite(value), np.abs(value), 0)
        typical = np.sqrt(np.mean(size**2))
        # Twice, because this reference has a rounding error of its own.
        return BoundedValue(value, 2 * slack * sum_error(length, str(result.dtype), size, typical))

    cached = functools.lru_cache(4)
    return Expected(poison, cached(lambda slack: {i: estimate(results[i], slack) for i in results}))


def _run_untuned(task: Task, arguments: Mapping[int, Array]) -> dict[int, Array]:
    arrays = [GuardedArray.holding(arguments[i]) for i in range(len(task.func.params))]
    # TVM's own pipeline, so that a fault in our lowering is not in the reference too.
    module = tvm.tirx.build(task.func, tvm.target.Target(host_cpu().tvm_options))
    module["main"](*(array.tensor for array in arrays))
    return {i: arrays[i].array.copy() for i in task.outputs}
