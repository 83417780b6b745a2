"""The kernels of a library: one for each task, however many sizes that task was tuned at."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from search_spaces.candidate import Candidate
from search_spaces.errors import SpaceError
from search_spaces.program import Program
from search_spaces.ranges.buckets import Bucket
from search_spaces.ranges.kernel import program_as_written, ranged_program
from search_spaces.ranges.tasks import Sizes, task_at, task_up_to
from search_spaces.sizes import size_at
from search_spaces.space import Baseline, realize
from tuner.exporting.job import Job
from tuner.graph.distinct_tasks import resized
from tuner.graph.task_graph import DistinctTask, RangedTask, Step
from tuner.schedules.spaces import default_candidate


@dataclass(frozen=True, eq=False)
class LibraryKernel:
    """A program and the steps that call it. `buckets` are those that a ranged one has.

    Of its schedules, `candidate` is the one that may round most.
    """

    source: DistinctTask | RangedTask
    program: Program
    candidate: Candidate
    buckets: Sequence[Bucket] = ()


@dataclass(frozen=True, eq=False)
class SizedJob(Job):
    """A library's job at one size of each range, with a task for each kernel, to be checked."""

    given: Sequence[Candidate] = ()

    @cached_property
    def candidates(self) -> list[Candidate]:
        return list(self.given)


class LibraryKernels:
    """The kernels of a job, in the order in which the library numbers them."""

    def __init__(self, job: Job) -> None:
        self._job, workload = job, job.workload
        job.register_intrinsics()
        ranged_steps = {step for each in workload.ranged for step in each.steps}
        self.all: list[LibraryKernel] = []
        for distinct, candidate in zip(workload.tasks, job.candidates, strict=True):
            if steps := tuple(step for step in distinct.steps if step not in ranged_steps):
                program = candidate.program(distinct.task, job.target)
                self.all.append(LibraryKernel(replace(distinct, steps=steps), program, candidate))
        self.all += map(self._ranged, workload.ranged)

    @property
    def programs(self) -> list[Program]:
        return [each.program for each in self.all]

    @property
    def numbers(self) -> Mapping[Step, int]:
        return {step: number for number, each in enumerate(self.all) for step in each.source.steps}

    def job_at(self, sizes: Sizes, only: int | None = None) -> Job:
        """With `only`, the tasks of the other kernels keep their ranges, which saves time."""
        job, graph = self._job, self._job.workload.graph
        if not job.workload.ranges:
            return job
        where = ", ".join(f"{name}={size}" for name, size in sizes.items())

        def sized_task(number: int, source: DistinctTask | RangedTask) -> DistinctTask:
            if isinstance(source, DistinctTask):
                return source
            task = task_at(source.task, sizes) if only in (None, number) else source.task
            record = replace(job.workload.tasks[0].record, label=f"{source.label}, at {where}")
            return DistinctTask(task, record, source.steps)

        tasks = [sized_task(number, each.source) for number, each in enumerate(self.all)]
        of_step = {step: each.task for each in tasks for step in each.steps}
        sized = resized(graph, functools.partial(size_at, sizes=sizes), of_step)
        moved = dict(zip(graph.steps, sized.steps, strict=True))
        tasks = [replace(each, steps=tuple(map(moved.__getitem__, each.steps))) for each in tasks]
        workload = replace(job.workload, graph=sized, tasks=tuple(tasks), ranged=(), ranges=())
        candidates = [each.candidate for each in self.all]
        return SizedJob(workload, job.target, (None,) * len(tasks), given=candidates)

    def _ranged(self, ranged: RangedTask) -> LibraryKernel:
        job, ranges = self._job, self._job.workload.ranges
        if not ranged.buckets:
            as_written = realize(Baseline(ranged.task, job.target), {})[0]
            return LibraryKernel(ranged, program_as_written(ranged.task, ranges), as_written)
        by_id = dict(
            zip((t.record.workload_id for t in job.workload.tasks), job.candidates, strict=True)
        )
        schedules = [(b, by_id[i]) for b, i in zip(ranged.buckets, ranged.tuned, strict=True)]
        try:
            program, kept = ranged_program(ranged.task, schedules, job.target, ranges)
        except SpaceError:
            # A rewrite may apply only where a formula has a number in the place of a size.
            last = ranged.buckets[-1]
            schedules[-1] = last, default_candidate(task_up_to(ranged.task, last.limit), job.target)
            program, kept = ranged_program(ranged.task, schedules, job.target, ranges)
        loosest = max((c for _, c in schedules), key=lambda each: each.variant.error_factor)
        return LibraryKernel(ranged, program, loosest, kept)
