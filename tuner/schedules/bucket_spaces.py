"""A search space as one bucket of a ranged task may use it."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

from search_spaces.cpu.ranged_points import fit_for_range, packed_like
from search_spaces.errors import Rejected
from search_spaces.phases import ScheduleBuilder
from search_spaces.ranges.buckets import heaviest_stage
from search_spaces.space import Params, SearchSpace
from search_spaces.task import Task
from search_spaces.variants import Variant


class BucketSpace(SearchSpace):
    """The points of a space that serve a bucket's smaller sizes too.

    All buckets read one copy of the weights. So where `leader` gives the point of another bucket,
    these points pack the weights as it does. A point means here what it means in `space`, and its
    trial is stored under that name.
    """

    def __init__(
        self, space: SearchSpace, ranged: Task, leader: Callable[[], Params | None] = lambda: None
    ) -> None:
        super().__init__(space.task, space.target)
        self.space, self.parameters, self.leader = space, space.parameters, leader
        self._anchor = heaviest_stage(ranged)

    def normalize(self, params: Params) -> Params:
        if (other := self.leader()) is not None:
            params = packed_like(self.space, params, other)
        return fit_for_range(self.space, self.space.normalize(params), self._anchor)

    def allows(self, params: Params) -> bool:
        """Whether the point is one of these as it is."""
        try:
            return params.keys() == self.parameters.keys() and self.normalize(params) == params
        except (Rejected, LookupError):
            return False

    def schedule(self, builder: ScheduleBuilder, params: Params) -> None:
        self.space.schedule(builder, params)

    def check(self, params: Params) -> None:
        self.space.check(params)

    def first_guesses(self) -> Iterable[Params]:
        """Fitting may spoil a guess, so they are ranked again."""
        return sorted(self.legal_points(self._guesses), key=self.estimate)

    @cached_property
    def _guesses(self) -> list[Params]:
        return list(self.space.first_guesses())

    def features(self, params: Params) -> Sequence[float]:
        return self.space.features(params)

    def estimate(self, params: Params) -> float:
        return self.space.estimate(params)

    def variant(self, params: Params) -> Variant:
        return self.space.variant(params)
