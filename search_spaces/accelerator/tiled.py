"""Spaces that feed one instruction with tiles, block by block.

for outer blocks:                     rows or columns, as `order` says
  for inner blocks:                   the other of the two
    clear the sums
    for blocks of the sum:
      load a, load b                  here, or further out and for longer: `a_at`, `b_at`
      for tiles: instruction
    store
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace

from search_spaces import ir
from search_spaces.accelerator.calls import Instruction
from search_spaces.accelerator.intrinsics import intrinsic_name, scope_of
from search_spaces.accelerator.nests import DOUBLE_BUFFER
from search_spaces.accelerator.tiling import OUT_LEVEL, BlockTiling, block_sizes
from search_spaces.errors import NotApplicable, Rejected
from search_spaces.phases import ScheduleBuilder
from search_spaces.space import Params, SearchSpace, Value
from search_spaces.target import Target
from search_spaces.task import Task
from search_spaces.variants import Variant
from search_spaces.variants.v1.tile_layout import InstructionForm, TileLayout, lay_out
from search_spaces.variants.v1.tile_problem import (
    TileLoop,
    TileProblem,
    contraction_of,
    elementwise_of,
)
from search_spaces.variants.v1.tiles import COMPUTE, COPIES, lies_as_needed

_PLACES = ("start", "outer", "inner", "step")
_ARRAYS = ("a", "b", "out")
_GUESSES = 5


class TiledSpace(SearchSpace):
    """The base of the spaces that feed tiles of a problem to one instruction."""

    def __init__(self, task: Task, target: Target) -> None:
        super().__init__(task, target)
        if (description := target.accelerator) is None:
            raise NotApplicable("the target is no accelerator")
        self.description, self._problem = description, self._find(task)
        op = self._problem.op
        offered = [e for e in description.instructions if e.kind != "fill" and e.op == op]
        costs, reasons = [], []
        for instruction in offered:
            try:
                self._adopt(instruction)
                costs.append((self._tiling(self._smallest()).compute_cycles(), instruction))
            except (NotApplicable, Rejected) as reason:
                reasons.append(f"{instruction.function} cannot take it: {reason}")
        if not costs:
            lacking = f"the accelerator has no {op or 'gemm or dot'} instruction"
            raise NotApplicable("; ".join(reasons) or lacking)
        self._adopt(min(costs, key=lambda each: each[0])[1])

    @abstractmethod
    def _find(self, task: Task) -> TileProblem: ...

    def variant(self, params: Params) -> Variant:
        tiling = self._tiling(params)
        args = {
            "form": asdict(self._form(tiling.rows)),
            "extents": [tiling.extents[loop] for loop in tiling.layout.problem.loops],
            "repacked": list(tiling.repacked),
            "on_chip": bool(self.description.memory),
        }
        return Variant("accelerator_tiles", args=args)

    def schedule(self, builder: ScheduleBuilder, params: Params) -> None:
        tiling, instruction = self._tiling(params), self.instruction
        find = builder.unchecked.get_sblock  # the task's author may have used these names too
        problem, compute = tiling.layout.problem, find(COMPUTE)
        copies = {name: find(COPIES[name]) for name in self._moved}
        for name, block in copies.items():
            writer = compute if name == "out" else block
            builder.set_scope(writer, 0, scope_of(instruction.roles[name]))

        handles = builder.get_loops(compute)
        tile = handles[len(problem.loops) :]
        parts = {
            loop: builder.split(handle, [tiling.counts[loop], tiling.blocks[loop]])
            for loop, handle in zip(problem.loops, handles, strict=False)
        }
        outer = [[parts[loop][0] for loop in group] for group in tiling.groups]
        # The loops that share a tile of `b` are innermost, so that it stays in the array.
        inner = sorted(problem.loops, key=lambda loop: not problem.arrays["b"].index_of(loop))
        builder.reorder(*itertools.chain(*outer), *(parts[loop][1] for loop in inner), *tile)
        # Outside any loop, the load of a constant would count as preparation, which runs only once.
        start = builder.add_unit_loop(next(itertools.chain(*outer)))

        for name, block in copies.items():
            place = builder.reverse_compute_at if name == "out" else builder.compute_at
            place(block, [start, *itertools.chain(*outer[: tiling.levels[name]])][-1])
            if name in tiling.doubled:
                builder.annotate(block, DOUBLE_BUFFER, 1)
        if problem.op is None:
            builder.decompose_reduction(compute, outer[OUT_LEVEL][0])
        builder.tensorize(tile[0], intrinsic_name(self.description, instruction, tiling.rows))

    def check(self, params: Params) -> None:
        self._tiling(params).require_room()

    def estimate(self, params: Params) -> float:
        return self._tiling(params).cycles()

    def features(self, params: Params) -> Sequence[float]:
        tiling = self._tiling(params)
        sizes = [math.prod(tiling.held(name, level)) for name, level in tiling.levels.items()]
        busy = tiling.compute_cycles() / tiling.cycles()
        return [*super().features(params), *sizes, tiling.repeats(3), busy]

    def normalize(self, params: Params) -> Params:
        point, tiling = dict(params), self._tiling(params)
        loops = self._blocked(tiling.layout)
        for name, loop in ((name, loops[name]) for name in self._sizes):
            # The smallest block that needs no more steps, and so the least padding.
            least = -(-loop.extent // (tiling.layout.tiles[loop] * tiling.counts[loop]))
            point[name] = min(size for size in self._sizes[name] if size >= least)
        if not self._moved:
            return point
        tiling = self._tiling(point)
        for name, level in tiling.levels.items():
            if f"{name}_at" in point:
                held = tiling.held(name, level)
                level = next(n for n in range(level + 1) if tiling.held(name, n) == held)
                point[f"{name}_at"] = _PLACES[level]
            point[f"double_{name}"] = point[f"double_{name}"] and tiling.repeats(level) > 1
        return point

    def first_guesses(self) -> Iterator[Params]:
        """The best ends of several descents on the estimate, and the largest tile that fits."""
        largest = self.largest_tile()
        starts = [largest, self._grown({})]
        if "order" in self.parameters:
            starts += [
                self._grown({"order": order, f"{name}_at": place, f"double_{name}": doubled})
                for name, order in (("a", "rows"), ("b", "columns"))
                for place, doubled in (("start", False), ("outer", True))
            ]
        ends = self.legal_points(map(self._descend, filter(self.fits, starts)))
        best, *others = sorted(ends, key=self.estimate)[:_GUESSES]
        yield from self.legal_points([best, largest, *others])

    def largest_tile(self) -> Params:
        """The usual rule: blocks grow in turn for as long as they fit half of each memory."""
        point, names = self._smallest(), list(self._sizes)
        point = point | self._doubled if self.fits(point | self._doubled) else point
        while names:
            for name in list(names):
                larger = [size for size in self._sizes[name] if size > int(point[name])][:1]
                if larger and self.fits(point | {name: larger[0]}):
                    point = point | {name: larger[0]}
                else:
                    names.remove(name)
        return self.normalize(point)

    def remarks(self) -> Iterator[str]:
        instruction, tiling = self.instruction, self._tiling(self._smallest())
        layout, shape = tiling.layout, "x".join(map(str, instruction.shape))
        sizes = "x".join(str(loop.extent) for loop in layout.taken)
        yield f"tensorized with {instruction.function} ({shape}) over dimensions of {sizes}"
        for name, label in zip(
            _ARRAYS, ("the input", "the second operand", "the result"), strict=True
        ):
            if layout.problem.arrays[name].constant:
                yield f"{label} is constant, and is packed once before the first call"
            elif len(self.parameters.get(f"repack_{name}", ())) > 1:
                yield (
                    f"{label} has a stride of {layout.strides[name][-1]} along a tile's rows, so "
                    "the host repacks it or the DMA moves it element by element"
                )
            elif name in tiling.repacked:
                yield f"{label} is not in whole tiles of this layout, so the host copies it"
        stages = self._problem.flow.stages
        if stages[-1] is not self._problem.anchor:
            yield "what follows it runs on the host, and its cycles are counted"

    def _adopt(self, instruction: Instruction) -> None:
        found = {name: ir.dtype_of(self._problem.arrays[name].buffer) for name in _ARRAYS}
        if found != instruction.dtypes:
            ours, its = (
                "{a} and {b} to {out}".format(**each) for each in (found, instruction.dtypes)
            )
            raise NotApplicable(f"its dtypes are {ours}, not {its}")
        self.instruction = instruction
        self._moved = _ARRAYS if self.description.memory else ()
        self._doubled: dict[str, Value] = {f"double_{name}": True for name in self._moved}
        self._layouts: dict[int, TileLayout] = {}
        layout = self._layout(instruction.shape[0])
        # For each number of calls, the fewest rows that need no more.
        extent = layout.taken[0].extent
        by_calls = {-(-extent // rows): rows for rows in reversed(instruction.row_counts)}
        rows = sorted(by_calls.values())[-4:]
        self._sizes = {
            name: block_sizes(-(-loop.extent // tile) for tile in tiles)
            for name, loop in self._blocked(layout).items()
            for tiles in [rows if loop is layout.taken[0] else [layout.tiles[loop]]]
        }
        self.parameters = {"rows": rows, **self._sizes, **self._choices(layout)}
        self.check(self._smallest())

    def _choices(self, layout: TileLayout) -> dict[str, Sequence[Value]]:
        choices: dict[str, Sequence[Value]] = {}
        if self._moved and self._problem.op is None:
            choices = {"order": ("rows", "columns"), "a_at": _PLACES[::-1], "b_at": _PLACES[::-1]}
        for name in self._moved:
            choices[f"double_{name}"] = (False, True)
            if layout.strides[name][-1] > 1 and not layout.problem.arrays[name].constant:
                choices[f"repack_{name}"] = (True, False)
        return choices

    def _blocked(self, layout: TileLayout) -> dict[str, TileLoop]:
        """The loops whose block size is a parameter, under names that no author has chosen."""
        problem = layout.problem
        shared = problem.used_by(*_ARRAYS) if problem.op is None else []
        roles = (
            ("depth", "", "") if self.instruction.kind == "dot" else ("rows", "columns", "depth")
        )
        names = {
            loop: f"{'window' if loop.reduces else 'axis'}{i}"
            for i, loop in enumerate(problem.loops)
        }
        names |= {loop: role for loop, role in zip(layout.taken, roles, strict=False) if role}
        return {
            f"block_{name}": loop
            for loop, name in names.items()
            if self._moved and loop not in shared and loop not in layout.unsplit
            if loop.extent > layout.tiles[loop] or loop is layout.taken[0]
        }

    def _form(self, rows: int) -> InstructionForm:
        instruction = self.instruction
        # Packed tile by tile, a constant is read in long runs.
        packed = self._problem.op is None and self._problem.arrays["b"].constant
        dense = [n for n in _ARRAYS if not instruction.is_strided(n) or (n == "b" and packed)]
        return InstructionForm(
            instruction.kind, [rows, *instruction.shape[1:]], instruction.transposed_b, dense
        )

    def _layout(self, rows: int) -> TileLayout:
        if rows not in self._layouts:
            self._layouts[rows] = lay_out(self._problem, self._form(rows))
        return self._layouts[rows]

    def _tiling(self, params: Params) -> BlockTiling:
        layout = self._layout(int(params["rows"]))
        problem = layout.problem
        blocks = {loop: loop.extent if loop in layout.unsplit else 1 for loop in problem.loops}
        blocks |= {
            loop: min(int(params.get(name, 1)), -(-loop.extent // layout.tiles[loop]))
            for name, loop in self._blocked(layout).items()
        }
        shared, rows, columns = (problem.used_by("out", *each) for each in ("ab", "a", "b"))
        first, second = (columns, rows) if params.get("order") == "columns" else (rows, columns)
        groups = [[*shared, *first], second, problem.used_by("a", "b")]
        levels = {n: _PLACES.index(str(params.get(f"{n}_at", _PLACES[2]))) for n in self._moved}
        doubled = frozenset(name for name in self._moved if params[f"double_{name}"])
        tiling = BlockTiling(
            self.description, self.instruction, layout, groups, blocks, levels, doubled
        )
        if self._moved:
            repacked = [n for n in _ARRAYS if params.get(f"repack_{n}", problem.arrays[n].constant)]
        else:
            repacked = [n for n in _ARRAYS if not lies_as_needed(layout, n, tiling.extents)]
        return replace(tiling, repacked=repacked)

    def _smallest(self) -> dict[str, Value]:
        point = {name: choices[0] for name, choices in self.parameters.items()}
        return point | {"rows": self.parameters["rows"][-1]}

    def fits(self, point: Params) -> bool:
        try:
            self.check(point)
        except Rejected:
            return False
        return True

    def _grown(self, start: Params) -> Params:
        """Doubles whichever block gains most, for as long as one fits."""
        point = self._smallest() | self._doubled | dict(start)
        while larger := [
            grown
            for name, sizes in self._sizes.items()
            if point[name] != sizes[-1]
            for size in [next((n for n in sizes if n >= 2 * int(point[name])), sizes[-1])]
            if self.fits(grown := point | {name: size})
        ]:
            point = min(larger, key=self.estimate)
        return point

    def _descend(self, point: Params) -> Params:
        for name in [*self.parameters] * 2:
            changed = [{**point, name: choice} for choice in self.parameters[name]]
            point = min([point, *filter(self.fits, changed)], key=self.estimate)
        return point


class TiledContractionSpace(TiledSpace):
    """The space for matmuls and convolutions, on a gemm or dot-product instruction."""

    name = "accelerator_contraction"

    def _find(self, task: Task) -> TileProblem:
        return contraction_of(task)


class ElementwiseSpace(TiledSpace):
    """The space for an operation on two arrays of one shape, on an elementwise instruction."""

    name = "accelerator_elementwise"

    def _find(self, task: Task) -> TileProblem:
        return elementwise_of(task)
