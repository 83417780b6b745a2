"""Splits an argmax or an argmin into two plain reductions, which can be vectorized.

    for k: if x[k] > best:              best = max(x[k] for k)
        best, index = x[k], k           index = min(k for k if x[k] == best)

A NaN is never the extreme.
"""

from dataclasses import replace

import tvm
import tvm_ffi
from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Expr
from search_spaces.stages import map_loads
from search_spaces.variants.v2.assignments import Assignment
from search_spaces.variants.v2.indices import all_of, axis_like, identity_for, like


def with_arg_extremes_apart(assignments: list[Assignment]) -> list[Assignment]:
    for position in range(len(assignments) - 1):
        pair, earlier = assignments[position : position + 2], assignments[:position]
        for index, best in (pair, pair[::-1]):
            reads = [read.since for read in index.early if read.buffer.same_as(best.buffer)]
            sees_old_best = index is pair[0] or max(reads, default=position + 1) <= position
            if sees_old_best and (apart := _apart(index, best, earlier)):
                return with_arg_extremes_apart([*earlier, *apart, *assignments[position + 2 :]])
    return assignments


def _apart(index: Assignment, best: Assignment, earlier: list[Assignment]) -> list[Assignment]:
    loops = index.repeating_loops
    starts = [each for each in earlier if each.buffer.same_as(best.buffer)]
    is_pair = len(loops) == 1 and index.loops == best.loops and best.repeating_loops == loops
    others = [each for each in best.loads if not each.source.same_as(best.buffer)]
    if not (is_pair and starts and others and ir.dtype_of(index.target) in ("int32", "int64")):
        return []
    (loop,), start, x = loops, starts[-1].value, others[0]
    is_plain = isinstance(start, tirx.IntImm | tirx.FloatImm) and not starts[-1].conditions
    if not is_plain or ir.dtype_of(x) != ir.dtype_of(start):
        return []

    def after(update: Assignment, new: int) -> object:
        """What the update stores when it meets `new` at position 5, with 1 at 3 the best so far."""
        known = [(x, new), (best.target, 1), (index.target, 3)]

        def given(load: Expr) -> Expr:
            found = [number for each, number in known if tvm_ffi.structural_equal(each, load)]
            return like(found[0], load) if found else load

        stored = map_loads(
            tirx.Select(all_of(update.conditions), update.value, update.target), given
        )
        stored = ir.substitute(stored, {loop.var: like(5, loop.var)})
        return getattr(tvm.sym.Analyzer().simplify(stored), "value", None)

    if not all(map(_only_compares, (index, best))):
        return []
    values, places = ([after(update, new) for new in (0, 1, 2)] for update in (best, index))
    is_max = values == [1, 1, 2] and places[::2] == [3, 5]
    if not (is_max or (values == [0, 1, 1] and places[::2] == [5, 3])) or places[1] not in (3, 5):
        return []
    is_first = places[1] == 3
    extreme = (tirx.Max if is_max else tirx.Min)(
        best.target, tirx.Select(x > start if is_max else x < start, x, start)
    )
    again, outer = axis_like(loop), tuple(each for each in index.loops if each is not loop)
    found = tirx.decl_buffer(index.buffer.shape, ir.dtype_of(index.target), "found", layout=None)
    place = tirx.BufferLoad(found, index.target.indices)
    nowhere = identity_for("min" if is_first else "max", place)
    is_best = tirx.EQ(ir.substitute(x, {loop.var: again.var}), best.target)
    candidate = tirx.Select(is_best, again.var.astype(ir.dtype_of(place)), nowhere)
    is_new = tirx.NE(best.target, start) if is_first else tirx.NE(place, nowhere)
    return [
        replace(best, name="", conditions=(), value=extreme, early=()),
        Assignment("", outer, (), place, nowhere),
        Assignment(
            "", (*outer, again), (), place, (tirx.Min if is_first else tirx.Max)(place, candidate)
        ),
        Assignment(index.name, outer, (), index.target, tirx.Select(is_new, place, index.target)),
    ]


def _only_compares(update: Assignment) -> bool:
    """Whether it has no arithmetic or number of its own, so that three cases show what it does."""
    parts = [update.value, *update.conditions]
    blanked = [map_loads(part, lambda load: tirx.Var("element", load.ty)) for part in parts]
    others = (tirx.Add, tirx.Sub, tirx.Mul, tirx.Div, tirx.FloorDiv, tirx.FloorMod)
    calls = {ir.call_name(call) for call in ir.collect(blanked, tvm.ir.Call)}
    numbers = ir.collect(blanked, (*others, tirx.IntImm, tirx.FloatImm))
    return not numbers and calls <= {"if_then_else"}
