"""Chooses the few sizes at which a ranged task is tuned, and the sizes that each result serves."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from search_spaces import ir
from search_spaces.analysis import is_contraction
from search_spaces.ranges.tasks import Sizes, ranged_extents, ranges_of, stages_of
from search_spaces.sizes import SizeRange, is_ranged, largest, ranges_in, size_at
from search_spaces.stages import Stage
from search_spaces.task import Task

# The same for every range, so that a wider range finds the results of a narrower one.
_RUNGS = (1, 16, 128, 1024, 8192)
_MOST_BUCKETS = 4
# A bucket is kept if the next one would be this many times too large for it.
_FIRST_RATIO = 3
# A task that is no product needs one schedule for threads, and one for work as small as this.
_SMALL_WORK = 2**15
# Trials of a larger task are slow, and its best schedule no longer changes with its size...
_MOST_WORK, _MOST_ELEMENTS = 2**31, 2**23
# ...as long as each weight is still used this often.
_LEAST_REUSE = 128


@dataclass(frozen=True)
class Bucket:
    """The calls of a ranged task in which no extent is larger than at the sizes `limit`.

    They share the schedule that was tuned at the sizes `tuned`.
    """

    limit: Sizes
    tuned: Sizes


def buckets_of(task: Task) -> list[Bucket]:
    """In the order in which a call tries them. The last takes every size."""
    ranges, extents, anchor = ranges_of(task), ranged_extents(task), heaviest_stage(task)
    work = sum(stage.work for stage in stages_of(task))
    names, rungs = [size.name for size in ranges], [_rungs(size, anchor) for size in ranges]
    points = [dict(zip(names, each, strict=True)) for each in itertools.product(*rungs)]
    points.sort(key=lambda point: [size_at(size, point) for size in (work, *extents, *ranges)])
    most, least_work = (_MOST_BUCKETS, 0) if is_contraction(anchor) else (2, _SMALL_WORK)

    def thinned(ratio: int) -> list[Sizes]:
        kept: list[Sizes] = [points[-1]]
        for point in reversed(points[:-1]):
            serving = (p for p in kept if all(size_at(n, point) <= size_at(n, p) for n in extents))
            if size_at(work, next(serving)) > max(ratio * size_at(work, point), least_work):
                kept.insert(0, point)
        return kept

    limits = next(
        kept for i in itertools.count() if len(kept := thinned(_FIRST_RATIO << i)) <= most
    )
    return [Bucket(limit, _affordable(task, limit, ranges)) for limit in limits]


def work_at(task: Task, sizes: Sizes) -> int:
    """How many times a formula is evaluated."""
    return size_at(sum(stage.work for stage in stages_of(task)), sizes)


def weights_of(task: Task) -> int:
    """How many elements its constants have."""
    return sum(math.prod(ir.shape_of(task.original.params[i])) for i in task.constants)


def heaviest_stage(task: Task) -> Stage:
    return max(stages_of(task), key=lambda stage: (is_contraction(stage), largest(stage.work)))


def _rungs(size: SizeRange, anchor: Stage) -> list[int]:
    """A size that only lengthens an axis of another, as a cache does, changes no schedule."""
    zero = {size.name: 0}
    if not any(
        size in ranges_in([n]) and not is_ranged(size_at(n, zero))
        for n in (a.extent for a in anchor.axes)
    ):
        return [size.high]
    return [*(n for n in _RUNGS if size.low <= n <= size.high // 2), size.high]


def _affordable(task: Task, limit: Sizes, ranges: Sequence[SizeRange]) -> Sizes:
    """Halves the largest size until a trial is quick."""
    elements = [math.prod(ir.shape_of(param)) for param in task.original.params]
    varying = [count for i, count in enumerate(elements) if i not in task.constants]

    def is_slow(sizes: Sizes) -> bool:
        most = max(size_at(count, sizes) for count in varying)
        return work_at(task, sizes) > _MOST_WORK or most > _MOST_ELEMENTS

    sizes = dict(limit)
    while is_slow(sizes):
        halvable = [each.name for each in ranges if sizes[each.name] // 2 >= max(each.low, 2)]
        name = max(halvable, key=sizes.__getitem__, default=None)
        smaller = sizes if name is None else sizes | {name: sizes[name] // 2}
        if name is None or work_at(task, smaller) < _LEAST_REUSE * weights_of(task):
            break
        sizes = smaller
    return sizes
