"""Chooses the outputs on which a large task is checked, and finds what they are computed from.

A sample takes one axis of the outputs whole and a few indices of each other axis, with both ends
among them. There is a sample for each axis, so a fault in any one row or column is in one of them.
"""

import math
from dataclasses import dataclass

import numpy as np

from search_spaces import ir
from search_spaces.errors import NotApplicable
from search_spaces.ir import Buffer
from search_spaces.task import Task
from tuner.checking.error_bounds import Array
from tuner.checking.evaluator import Sample, indices_read


@dataclass(frozen=True)
class Effort:
    """The most elements that a reference computes, and the most terms that it sums for them."""

    elements: int
    terms: int

    def times_exceeded(self, task: Task, sample: Sample | None) -> float:
        sizes = sizes_computed(task, sample)
        terms = sum(sizes[each.buffer] * each.work // max(each.size, 1) for each in task.stages)
        return max(sum(sizes.values()) / self.elements, terms / self.terms)


#: About a second, and a few hundred megabytes.
FULL_EFFORT = Effort(2**23, 2**32)
#: For a check that is one of many, beside another of full effort.
BRIEF_EFFORT = Effort(2**16, 2**25)


def choose_samples(task: Task, effort: Effort = FULL_EFFORT) -> list[Sample]:
    """There are none if the task is to be checked whole."""
    try:
        excess = effort.times_exceeded(task, None)
    except NotApplicable:
        return []
    if excess <= 1:
        return []
    shapes = {task.func.params[i]: ir.shape_of(task.func.params[i]) for i in task.outputs}
    long_axes = {axis for shape in shapes.values() for axis, n in enumerate(shape) if n > 2}
    random = np.random.default_rng(0)

    def sample(whole_axis: int | None) -> Sample:
        share = 1 / (excess * len(long_axes))
        return _with_sources(
            task, {buffer: _grid(random, shapes[buffer], whole_axis, share) for buffer in shapes}
        )

    # A whole axis may need nearly everything that the task computes, as that of a softmax's rows.
    samples = [sample(axis) for axis in sorted(long_axes)]
    samples = [each for each in samples if effort.times_exceeded(task, each) <= 1]
    if long_axes and len(samples) < len(long_axes):
        samples.append(sample(None))
    cost = sum(effort.times_exceeded(task, each) for each in samples)
    return samples if cost < excess else []


def sizes_computed(task: Task, sample: Sample | None) -> dict[Buffer, int]:
    """How many elements of each stage the reference computes."""
    if sample is None:
        return {stage.buffer: stage.size for stage in task.stages}
    sizes = {buffer: math.prod(map(len, indices)) for buffer, indices in sample.items()}
    return {stage.buffer: sizes.get(stage.buffer, 0) for stage in task.stages}


def _grid(
    random: np.random.Generator, shape: tuple[int, ...], whole_axis: int | None, share: float
) -> tuple[Array, ...]:
    """Indices along each axis, which together select about `share` of the elements."""
    indices = [np.arange(extent) for extent in shape]
    thinned = sorted(set(range(len(shape))) - {whole_axis}, key=shape.__getitem__)
    for left, axis in zip(range(len(thinned), 0, -1), thinned, strict=True):
        extent = shape[axis]
        count = max(int(extent * min(share, 1) ** (1 / left)), 2)
        if count < extent:
            inner = 1 + random.choice(extent - 2, count - 2, replace=False)
            indices[axis] = np.concatenate([[0], np.sort(inner), [extent - 1]])
            share *= extent / count
    return tuple(indices)


def _with_sources(task: Task, outputs: Sample) -> Sample:
    needed, computed = dict(outputs), {stage.buffer for stage in task.stages}
    for stage in reversed(task.stages):
        for load in stage.loads if stage.buffer in needed else ():
            if load.source in computed:
                read = indices_read(stage, needed[stage.buffer], load)
                before = needed.get(load.source, read)
                needed[load.source] = tuple(map(np.union1d, before, read))
    return needed
