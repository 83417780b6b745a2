"""A task far below its roofline is flagged, and gets MetaSchedule's generated space too."""

from tvm import te

import tuner
from tuner.cli.progress import footnotes


def test_a_slow_task_is_flagged_and_searched_more_widely(tmp_path):
    x = te.placeholder((128, 256))
    # Each element is a call into the maths library, which is a hundred times a copy's cost.
    y = te.compute(x.shape, lambda *at: te.sin(te.cos(te.sin(x[at]))))
    db = tmp_path / "tuner.db"
    (task,) = tuner.tune(te.create_prim_func([x, y]), trials=6, threads=1, db=db, seed=1).tasks
    assert 0 < task.below_roofline < 0.1
    assert any("of roofline" in line for line in footnotes([task]))
    with tuner.open_database(db) as database:
        spaces = {trial.space for trial in database.trials()}
    assert spaces == {"baseline", "stagewise", "metaschedule"}
