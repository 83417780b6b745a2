"""MetaSchedule's generated space, for tasks that no space of ours recognises.

Each random decision in a generated trace becomes a parameter.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from search_spaces.errors import NotApplicable, Rejected, tvm_reason
from search_spaces.phases import ScheduleBuilder
from search_spaces.space import Params, SearchSpace, Value
from search_spaces.target import Target
from search_spaces.task import Task
from search_spaces.workarounds import light_tune_context

# -2 inlines a block and -1 leaves it at the root. TVM moves a depth that is not legal outwards.
_PLACES = range(-2, 12)


@dataclass(frozen=True)
class _Decision:
    """One sampling instruction of a trace. A tiling has a parameter for each inner factor."""

    kind: str
    parameters: Mapping[str, Sequence[Value]]
    extent: int = 1

    def fitted(self, params: Params) -> dict[str, Value]:
        """Makes the factors divide the extent, since TVM would replace them in silence."""
        if self.kind != "SamplePerfectTile":
            return {name: params[name] for name in self.parameters}
        fitted: dict[str, Value] = {}
        left = self.extent
        for name in reversed(list(self.parameters)):
            fitted[name] = factor = max(d for d in _divisors(left) if d <= int(params[name]))
            left //= factor
        return fitted

    def value(self, params: Params) -> int | list[int]:
        values = [int(params[name]) for name in self.parameters]
        if self.kind == "SamplePerfectTile":
            outermost = self.extent
            for factor in values:
                outermost //= factor
            return [outermost, *values]
        (choices,) = self.parameters.values()
        return choices.index(values[0]) if self.kind == "SampleCategorical" else values[0]


class SketchSpace(SearchSpace):
    """A generator's sketches as a search space, with a parameter for each random decision.

    `sketches` are the schedules that MetaSchedule calls design spaces.
    """

    name = "metaschedule"

    def __init__(
        self, task: Task, target: Target, sketches: Sequence[Any], postprocs: Sequence[Any]
    ) -> None:
        super().__init__(task, target)
        self._sketches, self._postprocs = [each.trace for each in sketches], postprocs
        self._decisions = [_decisions_of(sketch) for sketch in self._sketches]
        self.parameters = {"sketch": [f"s{i}" for i in range(len(self._sketches))]} | {
            name: choices
            for decisions in self._decisions
            for decision in decisions
            for name, choices in decision.parameters.items()
        }

    def normalize(self, params: Params) -> Params:
        point = {name: choices[0] for name, choices in self.parameters.items()}
        point["sketch"] = params["sketch"]
        for decision in self._decisions[_sketch_of(params)]:
            point |= decision.fitted(params)
        return point

    def schedule(self, builder: ScheduleBuilder, params: Params) -> None:
        schedule, decisions = builder.unchecked, iter(self._decisions[_sketch_of(params)])

        def decide(step: Any, _inputs: Any, _attrs: Any, _decision: Any) -> Any:
            return next(decisions).value(params) if step.kind.name.startswith("Sample") else None

        sketch = self._sketches[_sketch_of(params)]
        sketch.apply_to_schedule(schedule, remove_postproc=True, decision_provider=decide)
        schedule.enter_postproc()
        for postprocessor in self._postprocs:
            if not postprocessor.apply(schedule):
                raise Rejected(f"{type(postprocessor).__name__} refuses it")


class GeneratedSpace(SketchSpace):
    """The sketches that MetaSchedule's own rules generate for a task on a CPU."""

    def __init__(self, task: Task, target: Target) -> None:
        if target.cpu is None:
            raise NotApplicable("MetaSchedule has no rules for this target")
        try:
            context = light_tune_context(task.func, target.tvm_target)
            sketches = context.generate_design_space()
        except Exception as error:
            raise NotApplicable(f"its rules fail on this task: {tvm_reason(error)}") from error
        super().__init__(task, target, sketches, context.space_generator.postprocs)

    def remarks(self) -> Iterator[str]:
        yield "MetaSchedule's own rules, which need more trials than the other spaces"


def _sketch_of(params: Params) -> int:
    return int(str(params["sketch"])[1:])


def _decisions_of(sketch: Any) -> list[_Decision]:
    """Sketches share a parameter where their steps and sizes agree, so results carry over."""
    decisions: list[_Decision] = []
    for step in sketch.insts:
        kind = str(step.kind.name)
        number = sum(decision.kind == kind for decision in decisions)
        if kind == "SamplePerfectTile":
            extent = 1
            for factor in sketch.decisions[step]:
                extent *= int(factor)
            parts, limit = int(step.attrs[0]), int(step.attrs[1])
            factors: dict[str, Sequence[Value]] = {
                f"tile{number}_{extent}_{part}of{parts}": [
                    d for d in _divisors(extent) if part < parts or limit < 0 or d <= limit
                ]
                for part in range(2, parts + 1)
            }
            decisions.append(_Decision(kind, factors, extent))
        elif kind == "SampleCategorical":
            choices = [int(choice) for choice in step.attrs[0]]
            name = f"choice{number}_of{len(choices)}_to{choices[-1]}"
            decisions.append(_Decision(kind, {name: choices}))
        elif kind == "SampleComputeLocation":
            decisions.append(_Decision(kind, {f"place{number}": _PLACES}))
        elif kind.startswith("Sample"):
            raise NotApplicable(f"its traces use {kind}, which has no parameters here")
    return decisions


def _divisors(number: int) -> list[int]:
    small = [d for d in range(1, int(number**0.5) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})
