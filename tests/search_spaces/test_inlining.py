import pytest
from tvm import te

import tuner
from search_spaces.inlining import StageFlow, cast_depth


def doubling(y):
    return lambda i: y[i] * y[i] * 0.25 + 0.5


def sharing(y):
    return lambda i: (value := y[i] * 0.5) * value + 0.5


def sliding(y):
    return lambda i: (y[i] + y[(i + 1) % 64]) * 0.5


def casting(y):
    return lambda i: (y[i].astype("int32") + 1).astype("float32")


def chain(link, length):
    y = x = te.placeholder((64,), name="x")
    for number in range(length):
        y = te.compute((64,), link(y), name=f"link{number}")
    return te.create_prim_func([x, y])


def kept_stages(func):
    flow = StageFlow.of(func, ())
    inlined = flow.worth_inlining()
    assert len(inlined) < 8 * (len(flow.stages) - len(inlined)), "expanding this would hang"
    return flow.without(inlined).stages


@pytest.mark.parametrize("link", [doubling, sharing, sliding, casting])
def test_formulas_stay_small_however_long_the_chain(link):
    assert len(kept_stages(chain(link, 4))) == 1
    for stage in kept_stages(chain(link, 40)):
        assert len(stage.loads) <= 64 and cast_depth(stage.value) <= 16


def test_a_long_chain_is_tuned(tmp_path):
    (task,) = tuner.tune(chain(doubling, 26), trials=2, threads=1, db=tmp_path / "tuner.db").tasks
    assert (task.trials, task.failures, task.error) == (2, 0, None)
