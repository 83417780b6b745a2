"""A CPU as stock TVM compiles for it, and those of our spaces that are fast there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import tvm

from search_spaces.analysis import is_contraction
from search_spaces.cpu.contraction import ContractionSpace
from search_spaces.cpu.hardware import cpu_of
from search_spaces.cpu.problem import Problem, Side, Tiling, sides_of
from search_spaces.cpu.stagewise import StagewiseSpace
from search_spaces.cpu.target import CpuTarget
from search_spaces.errors import NotApplicable, Rejected
from search_spaces.ir import PrimFunc
from search_spaces.normal_form import NormalForm
from search_spaces.space import Params, SearchSpace, schedule_point
from search_spaces.target import Target
from search_spaces.task import Task
from search_spaces.variants import DIRECT
from tuner.measure.tvm_targets import cpu_target
from tuner.schedules.stock.conversion import stock_slowdown

_MOST_SLOWDOWN = 4


@dataclass(frozen=True)
class StockTarget(CpuTarget):
    """A CPU whose kernels are compiled by stock TVM, without our lowering."""

    @classmethod
    def of(cls, tvm_target: Any) -> "StockTarget":
        target = cpu_target(tvm_target)
        return cls(target.cpu, target.threads)

    def spaces(self) -> Sequence[type[SearchSpace]]:
        return [EvenContractionSpace, EvenStagewiseSpace]

    def build(self, functions: Mapping[str, PrimFunc]) -> Any:
        named = {name: func.with_attr("global_symbol", name) for name, func in functions.items()}
        return tvm.tirx.build(tvm.IRModule(named), self.tvm_target)


class EvenContractionSpace(ContractionSpace):
    """The points of the contraction space whose tiles and blocks divide their axes."""

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        if self.problem.variant != DIRECT:
            raise NotApplicable(f"it needs the rewrite {self.problem.variant.name}")
        if not list(self.first_guesses()):
            raise NotApplicable("whole vectors divide no axis of its result")

    def check(self, params: Params) -> None:
        super().check(params)
        if any(side.extent % side.tile for side in self._sides(params)):
            raise Rejected("the tile leaves a remainder")

    def normalize(self, params: Params) -> Params:
        point = dict(super().normalize(params))
        for position, name in enumerate(("row_block", "column_block")):
            smaller = [size for size in self.parameters[name] if int(size) < int(point[name])]
            while (side := self._sides(point)[position]).units % side.block_units:
                point[name] = smaller.pop()
        return super().normalize(point)

    def _problem(self) -> Problem:
        return Problem.of(NormalForm(self.task, DIRECT), cpu_of(self.target), self.target.threads)

    def _sides(self, params: Params) -> tuple[Side, Side]:
        fields: dict[str, Any] = dict(params)
        return sides_of(self.problem, self._arrangements[fields["axes"]], Tiling(**fields))


class EvenStagewiseSpace(StagewiseSpace):
    """The stagewise space, leaving contractions and odd sizes to MetaSchedule's own rules."""

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        if any(map(is_contraction, task.stages)):
            raise NotApplicable("it does not tile a contraction")
        guess = schedule_point(self, next(iter(self.first_guesses())))
        if stock_slowdown(task, guess.mod["main"]) > _MOST_SLOWDOWN:
            raise NotApplicable("its vectors leave a remainder")

    def _form(self) -> NormalForm:
        """Stock TVM replays a trace on the function as it is written."""
        return NormalForm(self.task, DIRECT)
