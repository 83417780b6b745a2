"""Attention for one query at a time, as in a decoder's step. The lanes run along a head's depth.

    for group of heads, query:                          in parallel
        for run of keys, head, key j of the run:
            logits[head, j] = logit(sum(key[j, head, :] * query[head, :]))
        for head:
            logits[head, :] = exp(logits[head, :] - peak);  total = sum(logits[head, :])
        for run of keys, head, key j of the run:
            mix[head, :] += value[j, head, :] * logits[head, j]
        result = epilogue(mix / total)

A cache has all heads of a key side by side, so this reads it once, in order, where it lies.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tvm import tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, PrimFunc
from search_spaces.size_expressions import size_expression
from search_spaces.sizes import is_ranged, largest
from search_spaces.stages import Axis
from search_spaces.task import Task
from search_spaces.variants.attention.statements import (
    KINDS,
    ceil_div,
    decay,
    extent_of,
    head_at,
    higher,
    in_lanes,
    least,
    loop,
    multiplied,
    put,
    put_result,
    real,
    scratch,
    shift_for,
    with_nest,
)
from search_spaces.variants.attention.structure import Attention, attention_of, bound

_LARGEST_GROUP = 16
_MOST_UNROLLED = 16


def rewrite(task: Task, *, lanes: int, run: int, parts: int) -> PrimFunc:
    """The heads are shared among `parts` threads. With 0 there is no parallel loop."""
    a = attention_of(task.stages)
    heads = math.prod(axis.extent for axis in a.batch)
    fixed = math.prod(axis.extent for axis in a.batch if not is_ranged(axis.extent))
    most = min(max(fixed // max(parts, 1), 1), _LARGEST_GROUP)
    group = max(n for n in range(1, most + 1) if fixed % n == 0)

    def unit(number: Expr) -> Any:
        first, query = number // extent_of(a.queries) * group, number % extent_of(a.queries)
        return _QueryNest(a, lanes, run, group, first, query).statement()

    count = size_expression(heads // group * a.queries.extent)
    return with_nest(task, loop("unit", count, unit, KINDS.PARALLEL if parts else KINDS.SERIAL))


@dataclass(frozen=True)
class _QueryNest:
    """The loop nest of one query in `group` heads, from the head `first` on."""

    attention: Attention
    lanes: int
    run: int
    group: int
    first: Expr
    query: Expr

    def statement(self) -> Any:
        a, group = self.attention, self.group
        padded = (largest(a.keys.extent) // self.lanes + 2) * self.lanes
        queries, logits = (
            scratch("queries", group, a.depth.extent),
            scratch("logits", group, padded),
        )
        mix, totals = scratch("mix", group, a.width.extent), scratch("totals", group)

        def start(h: Expr) -> Any:
            def query(d: Expr, _: Expr) -> Any:
                return put(queries, (h, d), bound(a.query, {a.depth.var: d}))

            zeros = self._along(a.width, lambda e, _: put(mix, (h, e), real(0)))
            return ir.sequence([self._along(a.depth, query), zeros])

        def result(h: Expr, e: Expr) -> Any:
            mean = mix[h, e] * (real(1) / totals[h])
            if a.zero_for_nan:
                mean = tirx.Select(totals[h] > real(0), mean, real(0))
            return put_result(a, self.query, e, mean)

        return ir.sequence(
            [
                *map(tirx.AllocBuffer, (queries, logits, mix, totals)),
                self._each_head(start),
                self._each_run(
                    lambda h, first, count: loop(
                        "j", count, lambda j: self._logit(queries, logits, h, first + j)
                    )
                ),
                self._each_head(lambda h: self._weights(logits, totals, h)),
                self._each_run(lambda h, first, count: self._mix(logits, mix, h, first, count)),
                self._each_head(lambda h: loop("e", a.width.extent, lambda e: result(h, e))),
            ]
        )

    def _logit(self, queries: Buffer, logits: Buffer, h: Expr, j: Expr) -> Any:
        a = self.attention
        sums = scratch("sums", step := math.gcd(a.depth.extent, self.lanes))

        def add(d: Expr, lane: Expr) -> Any:
            key = bound(a.key, {a.keys.var: j, a.depth.var: d})
            return put(sums, (lane,), sums[lane] + key * queries[h, d])

        def logit(score: Expr) -> Any:
            return put(logits, (h, j), bound(multiplied(a.logit), {a.score: score, a.keys.var: j}))

        return ir.sequence(
            [
                tirx.AllocBuffer(sums),
                in_lanes(step, lambda i: put(sums, (i,), real(0))),
                self._along(a.depth, add),
                _across_lanes(sums, operator.add, logit),
            ]
        )

    def _weights(self, logits: Buffer, totals: Buffer, h: Expr) -> Any:
        lanes, keys = self.lanes, extent_of(self.attention.keys)
        peaks, sums, shift = scratch("peaks", lanes), scratch("sums", lanes), scratch("shift", 1)

        def each_key(statement: Callable[[Expr, Expr], Any]) -> Any:
            return loop(
                "j",
                ceil_div(keys, lanes),
                lambda j: in_lanes(lanes, lambda i: statement(j * lanes + i, i)),
            )

        return ir.sequence(
            [
                *map(tirx.AllocBuffer, (peaks, sums, shift)),
                in_lanes(lanes, lambda i: put(logits, (h, keys + i), real(-math.inf))),
                in_lanes(lanes, lambda i: put(peaks, (i,), real(-math.inf))),
                in_lanes(lanes, lambda i: put(sums, (i,), real(0))),
                each_key(lambda j, i: put(peaks, (i,), higher(logits[h, j], peaks[i]))),
                _across_lanes(peaks, higher, lambda peak: put(shift, (0,), shift_for(peak))),
                each_key(lambda j, _: put(logits, (h, j), decay(logits[h, j] - shift[0]))),
                each_key(lambda j, i: put(sums, (i,), sums[i] + logits[h, j])),
                _across_lanes(sums, operator.add, lambda total: put(totals, (h,), total)),
            ]
        )

    def _mix(self, logits: Buffer, mix: Buffer, h: Expr, first: Expr, count: Expr) -> Any:
        a, sums = self.attention, scratch("sums", self.attention.width.extent)

        def add(j: Expr, e: Expr) -> Any:
            value = bound(a.value, {a.keys.var: j, a.width.var: e})
            return put(sums, (e,), sums[e] + value * logits[h, j])

        return ir.sequence(
            [
                tirx.AllocBuffer(sums),
                self._along(a.width, lambda e, _: put(sums, (e,), mix[h, e])),
                loop("j", count, lambda j: self._along(a.width, lambda e, _: add(first + j, e))),
                self._along(a.width, lambda e, _: put(mix, (h, e), sums[e])),
            ]
        )

    def _each_head(self, statement: Callable[[Expr], Any]) -> Any:
        def head(h: Expr) -> Any:
            a = self.attention
            return bound(statement(h), {**head_at(a, self.first + h), a.queries.var: self.query})

        return loop("head", self.group, head)

    def _each_run(self, statement: Callable[[Expr, Expr, Expr], Any]) -> Any:
        """`statement` gets a head, the run's first key and its number of keys."""
        keys, run = extent_of(self.attention.keys), self.run
        return loop(
            "run",
            ceil_div(keys, run),
            lambda n: self._each_head(lambda h: statement(h, n * run, least(keys - n * run, run))),
        )

    def _along(self, axis: Axis, statement: Callable[[Expr, Expr], Any]) -> Any:
        """In vectors. `statement` gets a position and its lane."""
        step = math.gcd(axis.extent, self.lanes)
        count = axis.extent // step
        kind = KINDS.UNROLLED if count <= _MOST_UNROLLED else KINDS.SERIAL
        return loop(
            "vector", count, lambda v: in_lanes(step, lambda i: statement(v * step + i, i)), kind
        )


def _across_lanes(
    vector: Buffer, combine: Callable[[Expr, Expr], Expr], use: Callable[[Expr], Any]
) -> Any:
    """Combines its halves until one number is left."""
    if (count := ir.shape_of(vector)[0] // 2) == 0:
        return use(vector[0])
    half = scratch("half", count)
    halving = in_lanes(count, lambda i: put(half, (i,), combine(vector[i], vector[i + count])))
    return ir.sequence([tirx.AllocBuffer(half), halving, _across_lanes(half, combine, use)])
