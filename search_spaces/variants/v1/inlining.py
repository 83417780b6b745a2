"""Decides which stages are worth a buffer, and folds the others into their readers."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import tvm
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, PrimFunc
from search_spaces.stages import Stage, map_loads, read_stages

# Each load of an inlined stage is a copy of its formula, so a chain can double at every link.
_MOST_COPIES = 48
# TVM's simplifier takes time that is exponential in how deeply casts are nested.
_DEEPEST_CASTS = 16


@dataclass(frozen=True, eq=False)
class FrozenFlow:
    """A function's stages, with the buffers that are results and those known before any call."""

    stages: tuple[Stage, ...]
    params: frozenset[Buffer]
    constants: frozenset[Buffer]

    @classmethod
    def of(
        cls, func: PrimFunc, constant_params: Collection[int], stages: Sequence[Stage] = ()
    ) -> Self:
        stages = tuple(stages) or read_stages(func)
        params = frozenset(func.params)
        constants = {func.params[i] for i in constant_params}
        for stage in stages:
            if stage.sources and constants.issuperset(stage.sources) and stage.buffer not in params:
                constants.add(stage.buffer)
        return cls(stages, params, frozenset(constants))

    def producer(self, buffer: Buffer) -> Stage | None:
        return next((stage for stage in self.stages if stage.buffer.same_as(buffer)), None)

    def readers(self, buffer: Buffer) -> list[Stage]:
        return [stage for stage in self.stages if buffer in set(stage.sources)]

    def worth_inlining(
        self, keep: Collection[Buffer] = (), *, padding: bool = False
    ) -> list[Stage]:
        """Stages that cost less to compute again at each use than to store and load."""
        inlined: list[Stage] = []
        # For each stage, the kept stages that will hold its formula, and how many times.
        ends_in: dict[Stage, Counter[Stage]] = {}
        casts_around: dict[Stage, int] = {}
        for stage in reversed(self.stages):
            readers, ends = self.readers(stage.buffer), Counter[Stage]()
            for reader in readers:
                for _ in _loads_of(stage.buffer, reader):
                    ends += ends_in[reader]
            casts = cast_depth(stage.value) + max(map(casts_around.__getitem__, readers), default=0)
            uses = sum(end.work for end in ends) / stage.size
            crosses = stage.buffer in self.constants and any(
                end.buffer not in self.constants for end in ends
            )
            cheap = uses <= 1 or (uses <= 2 and not _is_costly(stage.value))
            if (
                stage.reducer is None
                and ends
                and stage.buffer not in self.params.union(keep)
                and not crosses
                and max(ends.values()) <= _MOST_COPIES
                and casts <= _DEEPEST_CASTS
                and (cheap or not stage.sources or (padding and is_padding(stage)))
            ):
                inlined.append(stage)
                ends_in[stage], casts_around[stage] = ends, casts
            else:
                ends_in[stage], casts_around[stage] = Counter([stage]), cast_depth(stage.value)
        return inlined[::-1]

    def without(self, inlined: Collection[Stage]) -> Self:
        """What is left once those stages are inlined."""
        formulas: dict[Buffer, Stage] = {}

        def expand(load: Expr) -> Expr:
            if (stage := formulas.get(load.source)) is None:
                return load
            axes = zip(stage.axes, load.indices, strict=True)
            return ir.substitute(
                stage.value, {axis.var: at.astype(ir.dtype_of(axis.var)) for axis, at in axes}
            )

        kept = []
        for stage in self.stages:
            expanded = replace(stage, value=map_loads(stage.value, expand))
            if stage in inlined:
                formulas[stage.buffer] = expanded
            else:
                kept.append(expanded)
        return replace(self, stages=tuple(kept))


def is_padding(stage: Stage) -> bool:
    """Whether the stage copies a buffer, with a fixed value where it would be out of range."""
    return ir.call_name(stage.value) == "if_then_else" and not (
        _is_costly(stage.value) or len(stage.loads) != 1
    )


def cast_depth(value: Expr) -> int:
    depths: dict[Expr, int] = {}
    for cast in ir.collect(value, tirx.Cast):
        depths[cast] = 1 + max((depths[c] for c in ir.collect(cast.value, tirx.Cast)), default=0)
    return max(depths.values(), default=0)


def _loads_of(buffer: Buffer, reader: Stage) -> list[Expr]:
    return [load for load in reader.loads if load.source.same_as(buffer)]


def _is_costly(value: Expr) -> bool:
    calls = {ir.call_name(call) for call in ir.collect(value, tvm.ir.Call)}
    return bool(calls - {"if_then_else"} or ir.collect(value, tirx.Div))
