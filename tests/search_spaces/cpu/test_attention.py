"""The attention space, on functions as a user writes them."""

import math
import random
from itertools import islice

import pytest
from tvm import te, tirx, topi

from search_spaces import ir
from search_spaces.cpu.attention_space import AttentionSpace
from search_spaces.cpu.hardware import host_cpu
from search_spaces.cpu.target import CpuTarget
from search_spaces.errors import NotApplicable
from search_spaces.space import realize
from search_spaces.task import Task
from tuner.search.points import Points

HOST = CpuTarget(host_cpu(), threads=2)
HIDDEN = tirx.const(-math.inf, "float32")


def attention(heads, queries, keys, depth, width=None, *, groups=1, mask=None, after=None, axis=-1):
    """The operands and the result lie as a model's projections leave them, with heads inside."""
    q = te.placeholder((queries, heads, depth), name="q")
    k = te.placeholder((keys, heads // groups, depth), name="k")
    v = te.placeholder((keys, heads // groups, width or depth), name="v")
    extra = {
        "padding": [te.placeholder((keys,), "bool", name="seen")],
        "bias": [te.placeholder((heads, queries, keys), name="bias")],
    }.get(mask, [])
    d, j = te.reduce_axis((0, depth), "d"), te.reduce_axis((0, keys), "j")
    shape = heads, queries, keys
    scores = te.compute(shape, lambda h, i, j: te.sum(q[i, h, d] * k[j, h // groups, d], d))
    masked = {
        None: lambda x, h, i, j: x,
        "causal": lambda x, h, i, j: tirx.Select(j <= i + (keys - queries), x, HIDDEN),
        "future": lambda x, h, i, j: x + tirx.Select(j > i - 3, HIDDEN, tirx.const(0.0)),
        "window": lambda x, h, i, j: tirx.Select(tirx.all(j < i + 1, j > i - 5), x, HIDDEN),
        "padding": lambda x, h, i, j: tirx.Select(extra[0][j], x, HIDDEN),
        "bias": lambda x, h, i, j: x + extra[0][h, i, j],
    }[mask]
    logits = te.compute(shape, lambda *at: masked(scores[at] * depth**-0.5, *at), name="logits")
    plain = topi.nn.softmax(logits, axis)
    weights = te.compute(shape, lambda *at: after(plain[at]), name="after") if after else plain
    mixed = te.compute(
        (heads, queries, width or depth),
        lambda h, i, e: te.sum(v[j, h // groups, e] * weights[h, i, j], j),
    )
    return Task.of(te.create_prim_func([q, k, v, *extra, topi.transpose(mixed, (1, 0, 2))]))


def zero_for_nan(weight):
    return tirx.Select(tirx.isnan(weight), tirx.const(0.0), weight)


CASES = {
    "whole blocks": lambda: attention(2, 48, 96, 16),
    "odd sizes": lambda: attention(3, 37, 101, 5, 13),
    "one query": lambda: attention(4, 1, 50, 16, groups=2),
    "one key": lambda: attention(2, 9, 1, 8),
    "causal with a past": lambda: attention(4, 35, 70, 8, groups=4, mask="causal"),
    "a sliding window": lambda: attention(1, 120, 120, 8, mask="window"),
    "rows that see nothing": lambda: attention(2, 40, 40, 8, mask="future", after=zero_for_nan),
    "padding": lambda: attention(2, 20, 33, 8, mask="padding"),
    "a bias": lambda: attention(2, 20, 33, 8, mask="bias"),
}


@pytest.mark.parametrize("name", CASES)
def test_the_first_guess_and_another_point_are_right(name, check_point):
    space = AttentionSpace(CASES[name](), HOST)
    first = next(iter(space.first_guesses()))
    for point in (first, *islice(Points(space).unseen(set(), random.Random(name)), 1)):
        check_point(space, point)


@pytest.mark.parametrize(
    "task",
    [
        lambda: attention(6, 3, 21, 5, 12, groups=3, mask="causal"),
        lambda: attention(2, 4, 32, 32, mask="future", after=zero_for_nan),
    ],
)
def test_a_few_queries_are_right_one_at_a_time(task, check_point):
    space = AttentionSpace(task(), HOST)
    check_point(space, space.normalize({"form": "rowwise", "parts": 2}))


def test_a_decoders_step_starts_from_the_rowwise_form():
    space = AttentionSpace(attention(12, 1, 1024, 64), HOST)
    assert next(iter(space.first_guesses()))["form"] == "rowwise"


def test_memory_does_not_grow_with_the_square_of_the_length():
    space = AttentionSpace(attention(1, 8192, 8192, 16), HOST)
    for guess in islice(space.first_guesses(), 2):
        allocations = ir.collect(HOST.lower(realize(space, guess)[1].kernel), tirx.AllocBuffer)
        assert 0 < sum(math.prod(ir.shape_of(each.buffer)) for each in allocations) < 8192 * 64


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"axis": 1}, "softmax over its keys"), ({"after": lambda w: w * w}, "divide its weights")],
)
def test_what_only_looks_like_attention_is_declined(options, reason):
    with pytest.raises(NotApplicable, match=reason):
        AttentionSpace(attention(2, 16, 16, 8, **options), HOST)
