from pathlib import Path

from tvm import s_tir

import tuner
from search_spaces.space import schedule_point
from tuner.schedules.spaces import SpaceChoice
from tuner.schedules.targets import open_target
from tuner.workloads.loading import load_workload

EXAMPLE = Path(__file__).parents[2] / "examples" / "order.py"


def test_the_first_guess_has_the_inner_loops_that_were_asked_for():
    (each,) = load_workload("conv2d:c=512,h=7,w=7,k=512,r=3,pad=1,bias=1,relu=1", {}).tasks
    space = SpaceChoice("Order", EXAMPLE).open(each.task, open_target("host", 1))
    schedule = s_tir.Schedule(schedule_point(space, space.first_guesses()[0]).mod)
    loops = schedule.get_loops(schedule.get_sblock(each.task.block_names["conv"]))
    assert [int(schedule.get(loop).extent) for loop in loops[-5:]] == [64, 8, 3, 3, 2]


def test_it_is_tuned_and_checked(tmp_path):
    conv = "conv2d:c=16,h=7,w=7,k=16,r=3,pad=1,bias=1,relu=1"
    result = tuner.tune(conv, space=f"{EXAMPLE}:Order", trials=4, db=tmp_path / "tuner.db")
    assert result.ok and (result.tasks[0].trials, result.tasks[0].failures) == (4, 0)
