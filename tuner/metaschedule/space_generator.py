"""Our spaces as a MetaSchedule SpaceGenerator."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from search_spaces.errors import Rejected, ReplayError
from search_spaces.space import Params, SearchSpace, schedule_point
from search_spaces.traces import dump_trace
from search_spaces.variants import DIRECT
from search_spaces.workarounds import address_of, initialize_generator
from tuner.errors import InputError
from tuner.metaschedule.stock_target import StockTarget
from tuner.schedules.spaces import SpaceOptions
from tuner.schedules.stock.conversion import stock_schedule, workload_of
from tuner.search.guided import GuidedSampler
from tuner.search.space_search import SpaceSearch

# By the address of TVM's object, since a context does not give back the Python one.
_initialized: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


@derived_object
class SpaceGenerator(ms.space_generator.PySpaceGenerator):
    """A MetaSchedule SpaceGenerator whose design spaces are points of our search spaces.

    A task that none of our spaces suits gets MetaSchedule's own sketches. `space` is as for
    `--space`. A stock strategy chooses among the `points` that the space's estimate likes best,
    since our parameters are not sampling steps. Ours searches all of it.
    """

    def __init__(self, space: str = "auto", *, points: int = 64) -> None:
        if type(points) is not int or points < 1:
            raise InputError(f"points is {points!r}; give a whole number from 1")
        self._option, self._points = space, points
        self.sch_rules = ms.ScheduleRule.create("llvm")
        # RewriteLayout would pack our packed weights again, which TVM then cannot split off.
        self.postprocs = [
            each
            for each in ms.Postproc.create("llvm")
            if not isinstance(each, ms.postproc.RewriteLayout)
        ]
        self.mutator_probs = ms.Mutator.create("llvm")
        self._space: SearchSpace | None = None

    def _initialize_with_tune_context(self, context: Any) -> None:
        self._seed = int(context.rand_state)
        self._target = StockTarget.of(context.target)
        self._wanted = self._points
        self._sketcher = ms.space_generator.PostOrderApply(
            sch_rules=self.sch_rules, postprocs=self.postprocs, mutator_probs=self.mutator_probs
        )
        initialize_generator(self._sketcher, context)
        _initialized[address_of(context.space_generator)] = self

    def generate_design_space(self, mod: Any) -> list[Any]:
        options = SpaceOptions.parse(self._option, self._target)
        with options.blaming_user_code():
            (selection,) = options.select([workload_of(mod).tasks[0].task], self._target)
            self._space = next(iter(selection.chosen.values()), None)
            if self._space is not None and (found := list(self._best_guesses(self._space, mod))):
                return found
        self._space = None
        return list(self._sketcher.generate_design_space(mod))

    def clone(self) -> Any:
        return SpaceGenerator(self._option, points=self._points)

    def _best_guesses(self, space: SearchSpace, mod: Any) -> Iterator[Any]:
        search = SpaceSearch(space, functools.partial(GuidedSampler, learns=False), self._seed)
        left = self._wanted
        for _ in range(self._wanted + self._points):
            if not left or (point := search.propose()) is None:
                return
            schedule = stock_point(space, point, mod)
            search.record(point, None if schedule is None else space.estimate(point))
            if schedule is not None:
                left -= 1
                yield schedule


def stock_point(space: SearchSpace, point: Params, module: Any) -> Any:
    """The point's schedule of `module`, or None if there is none."""
    if space.variant(point) != DIRECT:
        return None
    try:
        return stock_schedule(space.task, dump_trace(schedule_point(space, point).trace), module)
    except (Rejected, ReplayError, s_tir.ScheduleError):
        return None


def hand_over(generator: Any) -> None:
    """Tells a generator, if it is ours, that the strategy will not use its points."""
    if ours := _initialized.get(address_of(generator)):
        ours._wanted = 1


def space_of(generator: Any) -> SearchSpace | None:
    """The space behind a generator's design spaces, if they are ours."""
    ours = _initialized.get(address_of(generator))
    return ours and ours._space
