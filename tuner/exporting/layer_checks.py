"""What the self-test of an accelerator's export expects of each step of a model."""

import zlib
from dataclasses import dataclass, replace

import numpy as np

from tuner.checking.error_bounds import Array
from tuner.exporting.c_arrays import for_comment, little_endian, tolerance
from tuner.exporting.job import Job
from tuner.graph.task_graph import Tensor

#: Floats may differ in their last bits, so they have no checksum, and this many are compared.
_SAMPLES = 256


@dataclass(frozen=True)
class LayerCheck:
    """The check of one result of a step. `operand` is its place in the kernel's call, from the end.

    Integers have a CRC-32 `checksum`. Every `step`th float is within `tolerance` of `samples`.
    """

    call: int
    operand: int
    label: str
    size: int
    item_size: int
    checksum: int = 0
    step: int = 0
    samples: tuple[float, ...] = ()
    tolerance: float = 0.0


def with_every_result(job: Job) -> Job:
    """The job whose outputs are followed by the results of all its steps."""
    graph = job.workload.graph
    every = replace(graph, outputs=(*graph.outputs, *(tensor for *_, tensor in _results(job))))
    return replace(job, workload=replace(job.workload, graph=every))


def layer_checks(job: Job, results: list[Array]) -> list[LayerCheck]:
    """`results` are those that `with_every_result` adds."""
    checks, graph, numbers = [], job.workload.graph, job.task_numbers
    for (call, operand, _), values in zip(_results(job), results, strict=True):
        label = for_comment(job.workload.tasks[numbers[graph.steps[call]]].record.label)
        check = LayerCheck(call, operand, label, values.nbytes, values.itemsize)
        if (allowed := tolerance(values)) is None:
            checks.append(replace(check, checksum=zlib.crc32(little_endian(values))))
        else:
            step = values.size // _SAMPLES | 1
            # A sample that is not finite is not compared.
            samples = np.nan_to_num(values.ravel()[::step], nan=0, posinf=0, neginf=0).tolist()
            checks.append(replace(check, step=step, samples=tuple(samples), tolerance=allowed))
    return checks


def _results(job: Job) -> list[tuple[int, int, Tensor]]:
    steps = job.workload.graph.steps
    return [
        (call, position - len(step.task.outputs), step.tensors[parameter])
        for call, step in enumerate(steps if len(steps) > 1 else ())
        for position, parameter in enumerate(step.task.outputs)
    ]
