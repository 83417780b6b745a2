"""The least time that a task can take on a device, from its measured peak and bandwidth.

Both are measured as a task is, so they hold for any device: the peak with a small matmul, and the
bandwidth with a copy of about as many bytes as the task reads and writes.
"""

import math
from dataclasses import dataclass, field

from search_spaces import ir
from search_spaces.generated import GeneratedSpace
from search_spaces.task import Task
from tuner.graph.formulas import compute, load, new_buffer, task_of
from tuner.graph.loop_nests import matmul
from tuner.measure.measurer import Measurer
from tuner.schedules.bucket_spaces import BucketSpace
from tuner.schedules.outcomes import Point
from tuner.schedules.spaces import SpaceChoice
from tuner.tuning.planning import Planner
from tuner.tuning.task_state import TaskState

#: A task is far below its roofline if it reaches less than this share of it.
FAR_BELOW = 0.1
# A kernel that is shorter than this shows mostly what a call costs.
_SHORTEST_SECONDS = 10e-6
# No core multiplies or moves more than two vectors a cycle at this clock rate.
_FASTEST_CLOCK = 6e9
# A task's own spaces get this many trials before it is judged, if they have that many points.
_OWN_TRIALS = 8
_SIDE = 192
_LARGEST_COPY = 2**26


@dataclass(frozen=True)
class Roofline:
    """The roofline of a measurer's devices. It measures each figure when that is first needed."""

    measurer: Measurer
    _seconds: dict[int, float | None] = field(default_factory=dict)

    def share_if_far_below(
        self, task: Task, flops: int, seconds: float, deadline: float
    ) -> float | None:
        """The share of the roofline that a kernel reaches, or None unless it is far below."""
        target = self.measurer.target
        if target.cpu is None or self.measurer.unit != "seconds" or seconds < _SHORTEST_SECONDS:
            return None
        moved = _bytes_moved(task)
        vectors = max(flops * 2, moved) / target.cpu.vector_bytes
        if vectors / (2 * _FASTEST_CLOCK * target.threads) >= FAR_BELOW * seconds:
            return None  # no measurement could say otherwise
        size = min(4 ** round(math.log(moved, 4)), _LARGEST_COPY)
        product, copy = (self._measured(each, deadline) for each in (0, size))
        if product is None or copy is None:
            return None
        least = max(flops * product / (2 * _SIDE**3), copy * max(moved / size, 0.5))
        return least / seconds if least < FAR_BELOW * seconds else None

    def _measured(self, size: int, deadline: float) -> float | None:
        """The seconds of a copy that moves `size` bytes, or for 0 those of the matmul."""
        if size not in self._seconds:
            task, name = (_copy(size), "stagewise") if size else (_product(), "contraction")
            choice = SpaceChoice(name)
            guess = next(iter(choice.open(task, self.measurer.target).first_guesses()))
            outcomes = self.measurer.measure(task, [Point(choice, guess)], deadline=deadline)
            timings = [each for outcome in outcomes for each in outcome.timings]
            self._seconds[size] = min(timings, default=None)
        return self._seconds[size]


@dataclass(frozen=True)
class Widener:
    """The step that flags a task far below its roofline, and adds MetaSchedule's space to it.

    It only flags if there is no `planner`, as when the user has named a space.
    """

    roofline: Roofline
    planner: Planner | None

    def __call__(self, state: TaskState, deadline: float) -> None:
        if state.best is None or not (state.finished or state.trials >= _OWN_TRIALS):
            return
        share = self.roofline.share_if_far_below(state.task, state.flops, state.best, deadline)
        state.below_roofline, generated = share, SpaceChoice(GeneratedSpace.name)
        # A generated schedule holds for one size, so a bucket of a range cannot use it.
        is_closed = any(
            arm.choice == generated or isinstance(arm.search.points.space, BucketSpace)
            for arm in state.arms
        )
        if share and self.planner and not is_closed:
            self.planner.add_space(state, generated)


def _bytes_moved(task: Task) -> int:
    """Each parameter counts once, and what the task keeps for itself not at all."""
    sizes = [
        math.prod(ir.shape_of(param)) * ir.bytes_per_element(ir.dtype_of(param))
        for param in task.func.params
    ]
    return max(sum(sizes), 64)


def _product() -> Task:
    a, b = (new_buffer(name, (_SIDE, _SIDE), "float32") for name in "ab")
    stage = matmul(a, b)
    return task_of([a, b, stage.buffer], [stage], [1])


def _copy(size: int) -> Task:
    x = new_buffer("x", (size // 8,), "float32")
    stage = compute("copy", {"i": size // 8}, lambda i: load(x, [i]))
    return task_of([x, stage.buffer], [stage], [])
