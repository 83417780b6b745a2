import itertools
import random

import pytest
from tvm import s_tir, te, topi

from search_spaces.errors import Rejected
from search_spaces.order.hazards import find_under_vector, find_wrong_strides
from search_spaces.order.lost_work import find_lost_work
from search_spaces.order.replay import replay
from search_spaces.space import schedule_point
from tuner.schedules.spaces import SpaceChoice
from tuner.schedules.targets import open_target
from tuner.search.points import Points
from tuner.workloads.loading import load_workload

CONV = "conv2d:c=32,h=14,w=14,k=32,r=3,pad=1,bias=1,relu=1"
POINTS = 4


def softmax():
    x = te.placeholder((8, 256), name="x")
    return te.create_prim_func([x, topi.nn.softmax(x)])


def total():
    x = te.placeholder((2, 64, 64), name="x")
    return te.create_prim_func([x, topi.sqrt(topi.sum(x * x, axis=(1, 2)))])


@pytest.mark.parametrize(
    ("space", "workload"),
    [
        ("contraction", CONV),
        ("contraction", "matmul:m=17,n=32,k=64,dtype=int8"),
        ("winograd", CONV),
        ("stagewise", softmax),
        ("metaschedule", CONV),
        ("metaschedule", softmax),
        ("metaschedule", total),
    ],
)
def test_the_traces_of_a_space_are_clean(space, workload):
    (distinct,) = load_workload(workload() if callable(workload) else workload, {}).tasks
    opened = SpaceChoice(space).open(distinct.task, open_target("cascadelake", 2))
    linted = 0
    for point in itertools.islice(Points(opened).unseen(set(), random.Random(0)), POINTS):
        try:
            trace = schedule_point(opened, point).trace
        except (Rejected, s_tir.ScheduleError):  # no trace to lint
            continue
        steps = replay(opened.variant(point).apply(distinct.task), trace)
        for find in (find_lost_work, find_under_vector, find_wrong_strides):
            assert list(find(steps)) == [], trace
        linted += 1
    assert linted
