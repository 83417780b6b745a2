"""Matmuls and convolutions: a register tile of accumulators, in blocks that fit the caches."""

import bisect
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from search_spaces.analysis import Operand, factors_of, is_contraction
from search_spaces.cpu.arrangement import Arrangement, arrangements, needs_repacking, slides
from search_spaces.cpu.contraction_cost import CostEstimator
from search_spaces.cpu.contraction_nest import ContractionNest
from search_spaces.cpu.cost_constants import FITTED, CostConstants
from search_spaces.cpu.dot_products import dot_product_of
from search_spaces.cpu.hardware import cpu_of
from search_spaces.cpu.problem import Problem, Tiling, sides_of
from search_spaces.errors import NotApplicable, Rejected
from search_spaces.inlining import is_padding
from search_spaces.normal_form import normal_form
from search_spaces.phases import ScheduleBuilder
from search_spaces.space import Params, SearchSpace, Value
from search_spaces.target import Target
from search_spaces.task import Task
from search_spaces.variants import Variant

_BLOCK_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 1024)
_UNROLLS = (1, 2, 3, 4, 8)
_MOST_ACCUMULATOR_BYTES = 256 * 1024
_NARROW_BLOCKS = (1, 2, 8)
_LARGEST_BODY = 400
# The rest of a kernel takes about as long to compile as this many multiply-adds.
_CODE_AROUND_THE_BODY = 150
_WINDOWS = ("outer", "rows", "inner", "unrolled")
_MODES = ("direct", "packed", "inline", "block", "whole")
# Each earlier guess with the same arrangement makes a guess count as this much slower, for variety.
_REPETITION = 1.04
# A thread's band of rows may be this much higher than an even share.
_UNEVEN_SHARE = 1.1
# The estimate does not see that a split by rows keeps a model's data on its cores.
_WORTH_OF_ROW_SPLIT = 1.03
# Rows are prefetched only with all of these, so a descent by one parameter would not get there.
_STREAMED: Params = {
    "order": "rows",
    "row_block": _BLOCK_SIZES[-1],
    "column_block": _BLOCK_SIZES[-1],
    "depth_blocks": 1,
    "epilogue": "tile",
    "prefetch": True,
}


class ContractionSpace(SearchSpace):
    """The search space of a matmul or a convolution on a CPU. Its points are `Tiling`s."""

    name = "contraction"
    transferable = True

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        if _is_normalization(normal_form(task).task):
            raise NotApplicable("its only products are the squares of a normalization")
        self.problem = problem = self._problem()
        self._arrangements = {
            name: arrangement
            for name, arrangement in arrangements(problem.contraction, problem.group).items()
            if _suits(problem, arrangement)
        }
        if problem.steps == 1 or not self._arrangements:
            raise NotApplicable("no axis of its result can fill vectors and reuse what is loaded")
        self._estimators = {
            name: CostEstimator(problem, each) for name, each in self._arrangements.items()
        }
        self._modes = {
            name: [
                _operand_modes(problem, each, operand) for operand in problem.contraction.operands
            ]
            for name, each in self._arrangements.items()
        }
        self.parameters = self._parameters()

    def schedule(self, builder: ScheduleBuilder, params: Params) -> None:
        tiling = _tiling(params)
        ContractionNest(builder, self.problem, self._arrangements[tiling.axes], tiling).build()

    def variant(self, params: Params) -> Variant:
        return self.problem.variant

    def remarks(self) -> Iterator[str]:
        problem, contraction = self.problem, self.problem.contraction
        if problem.dot:
            yield f"tensorized with {problem.dot.instruction}, as variant {problem.variant.name}"
        elif all(each.dtype in ("int8", "uint8") for each in contraction.operands):
            reason = "its factors share no whole axis to sum over, or its weights are unsigned"
            if not dot_product_of(problem.cpu):
                reason = "the CPU has no dot-product instruction"
            yield f"not tensorized, so it multiplies in int32: {reason}"
        if any(each.constant and each.is_plain for each in contraction.operands):
            yield "constants are packed once, before the first call"

    def check(self, params: Params) -> None:
        tiling, problem = _tiling(params), self.problem
        arrangement = self._arrangements[tiling.axes]
        accumulators = tiling.rows * tiling.vectors
        if accumulators + (tiling.vectors if tiling.rows > 1 else 1) + 1 > problem.cpu.registers:
            raise Rejected(f"the tile needs more than the {problem.cpu.registers} registers")
        rows, columns = sides_of(problem, arrangement, tiling)
        block_bytes = rows.block_elements * columns.block_elements * problem.accumulator_bytes
        if tiling.epilogue == "block" and block_bytes > _MOST_ACCUMULATOR_BYTES:
            raise Rejected("a block's accumulators do not fit in the cache")
        if self._body_size(tiling) > _LARGEST_BODY:
            raise Rejected("the unrolled loop is too long")

    def normalize(self, params: Params) -> Params:
        point: dict[str, Any] = dict(params)
        arrangement, problem = self._arrangements[point["axes"]], self.problem
        point["rows"] = min(point["rows"], arrangement.rows.extent if arrangement.rows else 1)
        point["vectors"] = min(point["vectors"], -(-arrangement.columns.extent // problem.lanes))
        for name, modes in zip(("left", "right"), self._modes[point["axes"]], strict=True):
            point[name] = point[name] if point[name] in modes else modes[0]
        if point["depth_blocks"] > 1:
            point["epilogue"] = "block"
        if point["window"] == "inner":
            point["unroll"] = 1  # more would only repeat the loop over the window's rows
        k_extent = problem.k_axis.extent // point["depth_blocks"] if problem.k_axis else 1
        point["unroll"] = max(n for n in _UNROLLS if n <= point["unroll"] and k_extent % n == 0)
        sides = sides_of(problem, arrangement, _tiling(point))
        for name, side in zip(("row_block", "column_block"), sides, strict=True):
            point[name] = _BLOCK_SIZES[bisect.bisect_left(_BLOCK_SIZES, side.block_units)]
        estimator = self._estimators[point["axes"]]
        point["prefetch"] = point["prefetch"] and estimator.can_prefetch(_tiling(point), *sides)
        has_order = arrangement.groups or any(side.outer_loop for side in sides)
        if min(side.units for side in sides) == 1 and not (has_order or point["prefetch"]):
            point["order"] = "columns"
        return point

    def estimate(self, params: Params, fit: CostConstants = FITTED) -> float:
        return self._estimators[str(params["axes"])].cost(_tiling(params), fit).total

    def features(self, params: Params) -> Sequence[float]:
        tiling, problem = _tiling(params), self.problem
        estimator, arrangement = self._estimators[tiling.axes], self._arrangements[tiling.axes]
        cost = estimator.cost(tiling)
        rows, columns = sides_of(problem, arrangement, tiling)
        sizes = rows.block_elements, columns.block_elements, problem.steps / tiling.depth_blocks
        return [
            *(tiling.rows, tiling.vectors, tiling.rows * tiling.vectors, tiling.unroll),
            *map(math.log2, (*sizes, tiling.depth_blocks)),
            *(tiling.order == "rows", tiling.epilogue == "block", tiling.prefetch, tiling.parallel),
            *(_WINDOWS.index(tiling.window), _MODES.index(tiling.left), _MODES.index(tiling.right)),
            *(part / cost.total for part in cost[:5]),
            cost.share,
            len(arrangement.rows.axes) if arrangement.rows else 0,
            len(arrangement.columns.axes),
            estimator.stores_contiguously,
            *(len(problem.window), problem.group, problem.k_axis is None),
        ]

    def code_size(self, params: Params) -> float:
        tiling = _tiling(params)
        # The tile is copied for each edge of inlined padding, and for each remainder.
        copies = 3 if "inline" in (tiling.left, tiling.right) else 1
        for side in sides_of(self.problem, self._arrangements[tiling.axes], tiling):
            copies *= 2 if side.extent % side.tile else 1
        return _CODE_AROUND_THE_BODY + copies * self._body_size(tiling)

    def first_guesses(self) -> Iterator[Params]:
        """For each of the best few register tiles, the point with the lowest estimate."""
        found: list[Params] = []
        for axes in self._arrangements:
            start = self._plain_tiling(axes)._asdict()
            estimator = self._estimators[axes]
            ranked = sorted(
                self._with_each_tile(start), key=lambda p: estimator.cost(_tiling(p)).arithmetic
            )
            windows = [each for each in self.parameters["window"] if each in ("outer", "inner")]
            starts = [{**tile, "window": window} for tile in ranked[:3] for window in windows]
            found += map(self._descend, self.legal_points(starts))
        if inlined := [point for point in found if "inline" in point.values()]:
            # Such a tile lies in one line of the image, so each line reads all the weights.
            tiles = self._with_each_tile(min(inlined, key=self.estimate))
            found.append(self._descend(min(tiles, key=self.estimate)))
        ranked = sorted(self.legal_points(found), key=self.estimate)
        repeats = [sum(p["axes"] == q["axes"] for q in ranked[:i]) for i, p in enumerate(ranked)]
        varied = sorted(
            ranked, key=lambda p: self.estimate(p) * _REPETITION ** repeats[ranked.index(p)]
        )
        split = self.split_by_rows(varied[0]) if varied else None
        if split and self.estimate(split) <= _WORTH_OF_ROW_SPLIT * self.estimate(varied[0]):
            varied.insert(0, split)
        yield from self.legal_points(varied)

    def split_by_rows(self, params: Params) -> Params | None:
        """Each block makes its own copy of its input, so that no thread reads another's."""
        arrangement, threads = self._arrangements[str(params["axes"])], self.target.threads
        outermost = next(a for a in self.problem.contraction.anchor.spatial_axes if a.extent > 1)
        outer_rows = arrangement.row_outer or arrangement.rows
        if threads == 1 or outer_rows is None or outermost not in outer_rows.axes:
            return None

        def is_banded(point: Params) -> bool:
            rows, columns = sides_of(self.problem, arrangement, _tiling(point))
            first_band = -(-rows.blocks // threads) * rows.block_units
            is_even = first_band <= _UNEVEN_SHARE * -(-rows.units // threads)
            is_whole = columns.blocks == 1 and not arrangement.groups
            return is_even and (point["order"] == "rows" or is_whole)

        own = {name: "block" for name in ("left", "right") if params[name] == "whole"}
        start = self.normalize({**params, **own, "parallel": True})
        if is_banded(start):
            return start
        points = self.legal_points(
            {**start, "order": order, "row_block": size, "column_block": columns}
            for size in _BLOCK_SIZES
            for order, columns in (("rows", start["column_block"]), ("columns", _BLOCK_SIZES[-1]))
        )
        return min(filter(is_banded, points), key=self.estimate, default=None)

    def _body_size(self, tiling: Tiling) -> int:
        """The multiply-adds of the innermost loop, once it is unrolled."""
        window = self.problem.window
        unrolled = {"outer": [], "unrolled": window}.get(tiling.window, window[-1:])
        steps = tiling.unroll * math.prod(axis.extent for axis in unrolled)
        return tiling.rows * tiling.vectors * steps

    def _with_each_tile(self, point: Params) -> Iterable[Params]:
        return self.legal_points(
            {**point, "rows": rows, "vectors": vectors}
            for rows in self.parameters["rows"]
            for vectors in self.parameters["vectors"]
        )

    def _descend(self, point: Params) -> Params:
        """Coordinate descent on the estimate, which keeps the point's register tile."""
        free = [name for name in self.parameters if name not in ("axes", "rows", "vectors")]
        least, settled = self.estimate(point), set[str]()
        for name in free * 2:
            choices = [each for each in self._choices(point, name) if each != point[name]]
            changed = [] if name in settled else [{**point, name: each} for each in choices]
            for other in self.legal_points(changed):
                if other != point and (cost := self.estimate(other)) < least:
                    point, least, settled = other, cost, set()
            settled.add(name)
        # A copy pays only in narrow blocks, and narrow blocks only with a copy.
        direct = [name for name in ("left", "right") if point[name] == "direct"]
        copied = [
            {**point, name: "block", "column_block": size, "row_block": rows}
            for name in direct
            for size in _NARROW_BLOCKS
            for rows in (point["row_block"], _BLOCK_SIZES[-1])
        ]
        # Pointwise groups read memory in order only if a band is narrow and its loop is outside.
        has_groups = self._arrangements[str(point["axes"])].groups and not self.problem.window
        banded = [{**point, "order": "rows", "row_block": n} for n in _NARROW_BLOCKS if has_groups]
        streams = [p for p in self.legal_points([{**point, **_STREAMED}]) if p["prefetch"]]
        streams += filter(None, [self.split_by_rows(each) for each in streams])
        # Nor do threads pay once the descent has joined all the blocks.
        split = None if point["parallel"] else self.split_by_rows(point)
        others = self.legal_points([*copied, *banded, *streams, split or point])
        return min([point, *others], key=self.estimate)

    def _choices(self, point: Params, name: str) -> Sequence[Value]:
        """Of sizes of block that give the same blocks, only the least."""
        if name not in ("row_block", "column_block"):
            return self.parameters[name]
        sides = sides_of(self.problem, self._arrangements[str(point["axes"])], _tiling(point))
        units = sides[name == "column_block"].units
        return sorted({-(-units // size): size for size in reversed(_BLOCK_SIZES)}.values())

    def _plain_tiling(self, axes: str) -> Tiling:
        window = str(self.parameters["window"][0])
        parallel = self.target.threads > 1
        return Tiling(axes, 1, 1, 8, 1, "columns", 1, 1, window, "", "", "tile", False, parallel)

    def _problem(self) -> Problem:
        return Problem.of(normal_form(self.task), cpu_of(self.target), self.target.threads)

    def _parameters(self) -> dict[str, Sequence[Value]]:
        problem, all_ways = self.problem, self._arrangements.values()
        registers = problem.cpu.registers
        most_rows = max(each.rows.extent if each.rows else 1 for each in all_ways)
        most_vectors = max(-(-each.columns.extent // problem.lanes) for each in all_ways)
        k_extent = problem.k_axis.extent if problem.k_axis else 1
        windows = list(_WINDOWS)
        if len(problem.window) < 2:
            windows = ["outer", "unrolled"][: len(problem.window) + 1]
        elif problem.k_axis is None:
            windows.remove("rows")

        def modes(position: int) -> list[Value]:
            return list(dict.fromkeys(m for each in self._modes.values() for m in each[position]))

        return {
            "axes": list(self._arrangements),
            "rows": range(1, min(most_rows, registers - 2) + 1),
            "vectors": range(1, min(most_vectors, 8 if most_rows > 1 else 12) + 1),
            "row_block": _BLOCK_SIZES,
            "column_block": _BLOCK_SIZES,
            "order": ("columns", "rows"),
            "depth_blocks": [
                count
                for count in range(1, 65)
                if k_extent % count == 0 and (count == 1 or problem.steps // count >= 96)
            ],
            "unroll": [size for size in _UNROLLS if k_extent % size == 0],
            "window": windows,
            "left": modes(0),
            "right": modes(1),
            "epilogue": ("tile", "block"),
            "prefetch": (False, True),
            "parallel": (False, True) if self.target.threads > 1 else (False,),
        }


def _is_normalization(task: Task) -> bool:
    sums = [stage for stage in task.stages if stage.reducer]
    return len(sums) > 1 and any(map(factors_of, sums)) and not any(map(is_contraction, sums))


def _suits(problem: Problem, arrangement: Arrangement) -> bool:
    steps = [arrangement.columns.stride(each.offset) for each in problem.contraction.operands]
    if problem.dot:
        return steps == [0, problem.group] and len(arrangement.columns.axes) == 1
    return any(step != 0 for step in steps)


def _operand_modes(problem: Problem, arrangement: Arrangement, operand: Operand) -> list[str]:
    """The choices of `left` or `right`: where the operand is copied or computed, if at all."""
    if operand.constant:
        return ["packed"]
    movable = problem.contraction.feeds_anchor_alone(operand)
    # A block of merged pixels is no rectangle of the image, so its window has no bounds.
    merged = any(len(dim.axes) > 1 and dim.stride(operand.offset) != 0 for dim in arrangement.dims)
    block = ["block"] if operand.is_plain or not merged else []
    if needs_repacking(operand, arrangement.columns, problem.group):
        return ["whole", *block]
    if movable and operand.producer:
        # Padding along the lanes would cut the vectors at each edge into pieces.
        awkward = merged or problem.dot or slides(operand, arrangement.columns, problem.window)
        inline = is_padding(operand.producer) and not awkward
        return ["whole", *block, *(["inline"] if inline else [])]
    in_vectors = arrangement.columns.stride(operand.offset) != 0
    pays = (in_vectors and operand.is_plain) or problem.steps_by_pages(operand)
    return ["direct", *(block if pays else [])]


def _tiling(params: Params) -> Tiling:
    fields: dict[str, Any] = dict(params)
    return Tiling(**fields)
