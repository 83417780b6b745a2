import pickle

import numpy as np
import pytest
import tvm
from tvm import s_tir, te, tirx

from search_spaces.task import Task
from tuner.graph.identity import family_id, workload_id
from tuner.workloads.loading import load_workload

PINNED = {
    "conv2d:c=64,h=56,w=56,k=128,r=3,stride=2,pad=1,bias=1,relu=1": (
        "w1-c6fd1104dd070fa656a07ff7",
        "w1-4138e25ad87735f2f059ebe7",
    ),
    "matmul:m=128,n=3072,k=768,bias=1,relu=1,dtype=int8": (
        "w1-9b2732b2e1ae431f944fda30",
        "w1-850c061b8bc0a3e69f7c41ad",
    ),
    "add:m=4,n=4": ("w1-bfb3a1d48eb53b37ffa7961b", "w1-5943ba99fbf3a63eb54a6079"),
}


def matmul(names="abcd", m=4, scale=0.1, index="int64", constants=(1,), finish=tirx.exp):
    m, n, depth = (tirx.IntImm(index, size) for size in (m, 8, 8))
    a, b = te.placeholder((m, depth), name=names[0]), te.placeholder((depth, n), name=names[1])
    k = te.reduce_axis((tirx.IntImm(index, 0), depth), names[0] + "k")
    c = te.compute((m, n), lambda i, j: te.sum(a[i, k] * b[k, j], axis=k), name=names[2])
    d = finish and te.compute((m, n), lambda i, j: finish(c[i, j] * scale), name=names[3])
    return Task.of(te.create_prim_func([a, b, d if finish else c]), constants)


@pytest.mark.parametrize("spec", PINNED)
def test_digests_never_change(spec):
    (task,) = load_workload(spec, {}).tasks
    assert (task.record.workload_id, task.record.family) == PINNED[spec]


def test_a_spec_is_the_task_that_te_makes():
    (task,) = load_workload("matmul:m=4,n=8,k=8", {}).tasks
    assert task.record.workload_id == workload_id(matmul(finish=None))


def test_names_and_round_trips_do_not_count():
    task = matmul()
    equals = [
        matmul(names="wxyz"),
        matmul(scale=float(np.float32(0.1))),
        pickle.loads(pickle.dumps(task)),
        Task.of(task.func, task.constants),
        Task.of(tvm.script.from_source(task.original.script()), task.constants),
    ]
    assert {workload_id(equal) for equal in equals} == {workload_id(task)}


def test_all_else_counts():
    tasks = [
        matmul(),
        matmul(m=5),
        matmul(scale=float(np.nextafter(np.float32(0.1), np.float32(1)))),
        matmul(index="int32"),
        matmul(constants=()),
        matmul(constants=(0,)),
        matmul(finish=tirx.sin),
    ]
    assert len({workload_id(task) for task in tasks}) == len(tasks)


def test_a_family_leaves_out_the_sizes_only():
    assert family_id(matmul(m=5)) == family_id(matmul()) != family_id(matmul(finish=tirx.sin))
    specs = ["conv2d:c=8,h=7,w=7,k=4,r=3,pad=1", "conv2d:c=3,h=20,w=9,k=16,r=5,pad=2"]
    assert len({load_workload(spec, {}).tasks[0].record.family for spec in specs}) == 1


def test_a_trace_replays_on_an_equal_task_with_other_names():
    tasks = load_workload("matmul:m=4,n=8,k=8", {}).tasks[0].task, matmul("wxyz", finish=None)
    made, replayed = (s_tir.Schedule(task.func) for task in tasks)
    block = made.get_sblock("stage0")
    made.cache_read(block, 1, "global")
    made.transform_layout(block, ("read", 1), lambda k, j: (j // 4, k, j % 4))
    made.split(made.get_loops(made.get_sblock("arg1_global"))[0], [None, 2])
    made.trace.apply_to_schedule(replayed, remove_postproc=False)
    before, after = workload_id(tasks[0]), workload_id(Task.of(made.mod["main"], [1]))
    assert workload_id(Task.of(replayed.mod["main"], [1])) == after != before
