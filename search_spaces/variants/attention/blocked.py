"""Attention in blocks with a running softmax, so that no row of scores is ever whole in memory.

    for head, part of its queries:                      in parallel
        copy its keys and values                        if they are packed
        for block of queries:                           one query in each lane
            for block of keys:
                logits[j] = logit(sum(key[j, d] * queries[d] for d))     a tile of keys at a time
                peak = max(peak, logits);  fade = exp(old peak - peak)
                logits[j] = exp(logits[j] - peak);  total = total * fade + sum(logits)
                mix[e] = mix[e] * fade + sum(value[j, e] * logits[j] for j)
            result = epilogue(mix / total)

With the queries in the lanes, the softmax needs no sum across a vector, and keys and values are
read one number at a time from wherever they lie. Lanes and keys past the end repeat the last one,
and their results are dropped.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from search_spaces import ir
from search_spaces.ir import Buffer, Expr, PrimFunc, Var
from search_spaces.size_expressions import size_expression
from search_spaces.sizes import largest
from search_spaces.stages import Axis
from search_spaces.task import Task
from search_spaces.variants.attention.structure import (
    Attention,
    attention_of,
    bound,
    choice_of,
    is_minus_infinity,
)

_INDEX = "int64"
_KINDS = tirx.ForKind
# 2^x for |x| <= 1/2, a minimax fit with a relative error below 1e-7.
_EXP2 = (1.0, 0.693146978, 0.240222421, 0.0555073375, 0.00967151305, 0.00132647273)
_LOG2_E = 1.4426950408889634
# Adding this rounds a float32 to a whole number, whose biased value is then in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_ROUNDER_BITS = 0x4B40007F


def rewrite(task: Task, **blocking: Any) -> PrimFunc:
    body = _BlockedNest(attention_of(task.stages), **blocking).statement()
    root = s_tir.SBlock([], [], [], "root", body)
    return task.func.with_body(s_tir.SBlockRealize([], True, root))


@dataclass(frozen=True)
class _BlockedNest:
    """The loop nest of one attention.

    A block has `vectors` vectors of `lanes` queries, and `tiles` tiles of `tile` keys. The queries
    of a head are shared among `parts` threads; with 0 there is no parallel loop.
    """

    attention: Attention
    lanes: int
    vectors: int
    tile: int
    tiles: int
    pack: bool
    parts: int

    @property
    def _rows(self) -> int:
        return self.lanes * self.vectors

    def statement(self) -> Any:
        a, parts = self.attention, max(self.parts, 1)

        def unit(number: Expr) -> Any:
            part, rest, head = number % parts, number // parts, {}
            for axis in reversed(a.batch):
                head[axis.var], rest = rest % _extent(axis), rest // _extent(axis)
            blocks = _ceil(_extent(a.queries), self._rows)
            # Blocks are dealt out in turn, since under a causal mask the later ones take longer.
            return bound(self._head(part, parts, (blocks - part + parts - 1) // parts), head)

        count = size_expression(math.prod(axis.extent for axis in a.batch) * parts)
        return _loop("unit", count, unit, _KINDS.PARALLEL if self.parts else _KINDS.SERIAL)

    def _head(self, first: Expr, step: int, count: Expr) -> Any:
        a = self.attention
        key_copy, key = self._operand("keys", a.key, a.depth)
        value_copy, value = self._operand("values", a.value, a.width)
        blocks = _loop(
            "block", count, lambda n: self._queries((first + n * step) * self._rows, key, value)
        )
        return ir.sequence([*key_copy, *value_copy, blocks])

    def _operand(self, name: str, formula: Expr, axis: Axis) -> tuple[list[Any], "_Reader"]:
        """The statements that pack it, if any, and how to read it at a key and a position."""
        keys = self.attention.keys

        def read(j: Expr, k: Expr) -> Expr:
            return bound(formula, {keys.var: j, axis.var: k})

        if not self.pack:
            return [], read
        copy = _scratch(name, largest(keys.extent), axis.extent)
        step = math.gcd(axis.extent, self.lanes)

        def row(j: Expr) -> Any:
            def piece(k: Expr) -> Any:
                return _lanes(step, lambda i: _put(copy, (j, k * step + i), read(j, k * step + i)))

            return _loop("k", axis.extent // step, piece)

        return [tirx.AllocBuffer(copy), _loop("j", _extent(keys), row)], lambda j, k: copy[j, k]

    def _queries(self, first: Expr, key: "_Reader", value: "_Reader") -> Any:
        a, rows, span = self.attention, self._rows, self.tile * self.tiles
        s = _RunningSoftmax(
            queries=_scratch("queries", a.depth.extent, rows),
            logits=_scratch("logits", span, rows),
            mix=_scratch("mix", a.width.extent, rows),
            peak=_scratch("peak", rows),
            shift=_scratch("shift", rows),
            fade=_scratch("fade", rows),
            total=_scratch("total", rows),
        )
        present = _least(_extent(a.queries) - first, rows)
        needed = self._keys_needed(first + present - 1)

        def row(i: Expr) -> Expr:
            return first + i if a.queries.extent % rows == 0 else first + _least(i, present - 1)

        def query(i: Expr, d: Expr) -> Any:
            return _put(s.queries, (d, i), bound(a.query, {a.queries.var: row(i), a.depth.var: d}))

        def keys(block: Expr) -> Any:
            start, count = block * span, _least(needed - block * span, span)
            return ir.sequence(
                [
                    self._each_lane(lambda i: _put(s.fade, (i,), s.peak[i])),
                    _loop(
                        "tile",
                        _ceil(count, self.tile),
                        lambda t: self._logits(s, start, t * self.tile, count, row, key),
                    ),
                    *self._weights(s, count),
                    *self._mix(s, count, lambda j, e: value(start + j, e)),
                ]
            )

        def result(i: Expr, e: Expr) -> Any:
            places = {a.queries.var: first + i, a.width.var: e, a.mix: s.mix[e, i]}
            at = [bound(index, places) if isinstance(index, tirx.Var) else index for index in a.at]
            return _put(a.result, at, bound(a.epilogue, places))

        def normalized(e: Expr, i: Expr) -> Any:
            mean = s.mix[e, i] * s.fade[i]
            if a.zero_for_nan:
                mean = tirx.Select(s.total[i] > _float(0), mean, _float(0))
            return _put(s.mix, (e, i), mean)

        def each_sum(statement: Callable[[Expr, Expr], Any]) -> Any:
            return _loop("e", a.width.extent, lambda e: self._each_lane(lambda i: statement(e, i)))

        return ir.sequence(
            [
                *map(tirx.AllocBuffer, vars(s).values()),
                _loop("i", rows, lambda i: _loop("d", a.depth.extent, lambda d: query(i, d))),
                self._each_lane(lambda i: _put(s.peak, (i,), _float(-math.inf))),
                self._each_lane(lambda i: _put(s.total, (i,), _float(0))),
                each_sum(lambda e, i: _put(s.mix, (e, i), _float(0))),
                _loop("keys", _ceil(needed, span), keys),
                self._each_lane(lambda i: _put(s.fade, (i,), _float(1) / s.total[i])),
                each_sum(normalized),
                _loop("i", present, lambda i: _loop("e", a.width.extent, lambda e: result(i, e))),
            ]
        )

    def _logits(
        self,
        s: "_RunningSoftmax",
        start: Expr,
        offset: Expr,
        count: Expr,
        row: Callable[[Expr], Expr],
        key: "_Reader",
    ) -> Any:
        """One tile of keys against the block of queries."""
        a, sums = self.attention, _scratch("sums", self.tile, self._rows)

        def j(t: Expr) -> Expr:
            return start + _least(offset + t, count - 1)

        def add(d: Expr) -> Any:
            return self._each_of(
                self.tile,
                lambda t, i: _put(sums, (t, i), sums[t, i] + key(j(t), d) * s.queries[d, i]),
            )

        def logit(t: Expr, i: Expr) -> Any:
            places = {a.score: sums[t, i], a.queries.var: row(i), a.keys.var: j(t)}
            return _put(s.logits, (offset + t, i), bound(_multiplied(a.logit), places))

        def highest(t: Expr, i: Expr) -> Any:
            # A NaN is passed over here, and reaches the total through its own weight.
            new, old = s.logits[offset + t, i], s.peak[i]
            return _put(s.peak, (i,), tirx.Select(new > old, new, old))

        return ir.sequence(
            [
                tirx.AllocBuffer(sums),
                self._each_of(self.tile, lambda t, i: _put(sums, (t, i), _float(0))),
                _loop("d", a.depth.extent, add),
                self._each_of(self.tile, logit),
                self._each_of(self.tile, highest),
            ]
        )

    def _weights(self, s: "_RunningSoftmax", count: Expr) -> Iterator[Any]:
        """`fade` comes in as the old peak."""

        def shift(i: Expr) -> Any:
            # While every key so far is masked, the weights must be 0 and not NaN.
            is_empty = s.peak[i] < _float(-3.4028234663852886e38)
            return _put(s.shift, (i,), tirx.Select(is_empty, _float(0), s.peak[i]))

        def weight(j: Expr) -> Any:
            return ir.sequence(
                [
                    self._each_lane(
                        lambda i: _put(s.logits, (j, i), _decay(s.logits[j, i] - s.shift[i]))
                    ),
                    self._each_lane(lambda i: _put(s.total, (i,), s.total[i] + s.logits[j, i])),
                ]
            )

        yield self._each_lane(shift)
        yield self._each_lane(lambda i: _put(s.fade, (i,), _decay(s.fade[i] - s.shift[i])))
        yield self._each_lane(lambda i: _put(s.total, (i,), s.total[i] * s.fade[i]))
        yield _loop("j", count, weight)

    def _mix(self, s: "_RunningSoftmax", count: Expr, value: "_Reader") -> Iterator[Any]:
        """The values' width is cut into tiles of at most two sizes, which differ by one."""
        width = self.attention.width.extent
        number = -(-width // self.tile)
        sizes, done = [width // number + (n < width % number) for n in range(number)], 0
        for size, equal in itertools.groupby(sizes):
            repeats = len(list(equal))
            yield _loop(
                "tile",
                repeats,
                lambda t, size=size, done=done: self._mix_tile(
                    s, count, value, done + t * size, size
                ),  # type: ignore[misc]
            )
            done += repeats * size

    def _mix_tile(
        self, s: "_RunningSoftmax", count: Expr, value: "_Reader", first: Expr, size: int
    ) -> Any:
        sums = _scratch("sums", size, self._rows)

        def add(j: Expr) -> Any:
            return self._each_of(
                size,
                lambda e, i: _put(sums, (e, i), sums[e, i] + value(j, first + e) * s.logits[j, i]),
            )

        return ir.sequence(
            [
                tirx.AllocBuffer(sums),
                self._each_of(
                    size, lambda e, i: _put(sums, (e, i), s.mix[first + e, i] * s.fade[i])
                ),
                _loop("j", count, add),
                self._each_of(size, lambda e, i: _put(s.mix, (first + e, i), sums[e, i])),
            ]
        )

    def _keys_needed(self, last_query: Expr) -> Expr:
        """Under a causal mask, the keys after those that the last query sees have no weight."""
        a, analyzer = self.attention, tvm.sym.Analyzer()
        i, j, needed = a.queries.var, a.keys.var, _extent(a.keys)
        for excess in _limits(a.logit):
            if a.score in ir.variables_in(excess):
                continue
            by_key, by_query = (
                analyzer.simplify(bound(excess, {var: var + 1}) - excess) for var in (j, i)
            )
            if analyzer.can_prove(by_key == 1) and analyzer.can_prove(by_query <= 0):
                seen = 1 - bound(excess, {j: 0, i: last_query}).astype(_INDEX)
                needed = _least(needed, tirx.Max(seen, _index(0)))
        return needed

    def _each_lane(self, statement: Callable[[Expr], Any]) -> Any:
        def vector(v: Expr) -> Any:
            return _lanes(self.lanes, lambda i: statement(v * self.lanes + i))

        return _loop("vector", self.vectors, vector, _KINDS.UNROLLED)

    def _each_of(self, count: int, statement: Callable[[Expr, Expr], Any]) -> Any:
        return _loop(
            "t", count, lambda t: self._each_lane(lambda i: statement(t, i)), _KINDS.UNROLLED
        )


#: From a key's number and a position along its depth or width to that element.
_Reader = Callable[[Expr, Expr], Expr]


@dataclass(frozen=True)
class _RunningSoftmax:
    """The scratch buffers of one block of queries. The last axis of each is the queries."""

    queries: Buffer
    logits: Buffer
    mix: Buffer
    peak: Buffer
    shift: Buffer
    fade: Buffer
    total: Buffer


def _limits(logit: Expr) -> Iterator[Expr]:
    """Whole numbers, each of which is at most 0 wherever the logit is not minus infinity."""
    if isinstance(logit, tirx.Add):
        yield from _limits(logit.a)
        yield from _limits(logit.b)
    elif choice := choice_of(logit):
        for holds, other in (True, choice[2]), (False, choice[1]):
            if is_minus_infinity(other):
                yield from _implied(choice[0], holds)


def _implied(test: Expr, holds: bool) -> Iterator[Expr]:
    if isinstance(test, tirx.And if holds else tirx.Or):
        yield from _implied(test.a, holds)
        yield from _implied(test.b, holds)
    elif isinstance(test, tirx.Not):
        yield from _implied(test.a, not holds)
    elif (
        isinstance(test, tirx.LT | tirx.LE | tirx.GT | tirx.GE) and ir.dtype_of(test.a)[:3] == "int"
    ):
        is_less = isinstance(test, tirx.LT | tirx.LE) == holds
        is_strict = isinstance(test, tirx.LT | tirx.GT) == holds
        yield (test.a - test.b if is_less else test.b - test.a) + int(is_strict)


def _multiplied(logit: Expr) -> Expr:
    """Divisions by a number become products, which are several times faster."""

    def product(node: Expr) -> Expr:
        is_plain = isinstance(node.b, tirx.FloatImm) and 1e-30 < abs(node.b.value) < 1e30
        return node.a * tirx.const(1 / node.b.value, ir.dtype_of(node)) if is_plain else node

    return tvm_ffi.structural_map(logit, (tirx.Div, product))


def _decay(x: Expr) -> Expr:
    """exp of a number up to 0, or NaN. It is 0 where the true value would be subnormal."""

    def power(y: Var, rounded: Var) -> Expr:
        def polynomial(rest: Var) -> Expr:
            value = _float(_EXP2[-1])
            for coefficient in reversed(_EXP2[:-1]):
                value = value * rest + _float(coefficient)
            return value

        whole = tirx.reinterpret("int32", rounded) << tirx.IntImm("int32", 23)
        # The whole number is taken from the bits, since a simplifier would cancel `+ c - c`.
        exponent = (tirx.reinterpret("int32", rounded) - _ROUNDER_BITS).astype("float32")
        return _let(y - exponent, polynomial) * tirx.reinterpret("float32", whole)

    def floored(y: Var) -> Expr:
        low = tirx.Select(y < _float(-127), _float(-127), y)
        return _let(low, lambda y: _let(y + _float(_ROUNDER), lambda rounded: power(y, rounded)))

    return _let(x * _float(_LOG2_E), floored)


def _let(value: Expr, body: Callable[[Var], Expr]) -> Expr:
    name = tirx.Var("x", "float32")
    return tirx.Let(name, value, body(name))


def _loop(name: str, extent: Expr | int, body: Callable[[Var], Any], kind: Any = None) -> Any:
    var = tirx.Var(name, _INDEX)
    return tirx.For(
        var, _index(0), _index(extent), _KINDS.SERIAL if kind is None else kind, body(var)
    )


def _lanes(count: int, body: Callable[[Var], Any]) -> Any:
    return _loop("lane", count, body, _KINDS.VECTORIZED if count > 1 else None)


def _scratch(name: str, *shape: int) -> Buffer:
    return tirx.decl_buffer([*map(_index, shape)], "float32", name, scope="local", layout=None)


def _put(buffer: Buffer, at: Sequence[Expr | int], value: Expr) -> Any:
    return tirx.BufferStore(buffer, value, [*map(_index, at)])


def _extent(axis: Axis) -> Expr:
    return size_expression(axis.extent, _INDEX)


def _index(value: Expr | int) -> Expr:
    return tirx.IntImm(_INDEX, value) if type(value) is int else value


def _float(value: float) -> Expr:
    return tirx.const(value, "float32")


def _least(one: Expr | int, other: Expr | int) -> Expr:
    return tirx.Min(_index(one), _index(other))


def _ceil(size: Expr, step: int) -> Expr:
    return (size + (step - 1)) // step
