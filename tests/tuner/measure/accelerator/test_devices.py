import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tuner
from tuner.errors import InputError
from tuner.measure.measurer import open_measurer
from tuner.measure.options import DeviceOptions
from tuner.schedules.outcomes import Point
from tuner.schedules.spaces import SpaceOptions
from tuner.workloads.loading import load_workload

EXAMPLES = Path(__file__).parents[4] / "examples"
TARGET, DRIVER = str(EXAMPLES / "dma_conv.toml"), EXAMPLES / "dma_conv_driver.c"
SPEC = "conv2d:c=16,h=5,w=6,k=7,r=3,pad=1"


@pytest.fixture
def tune(tmp_path):
    def run(**options):
        (task,) = tuner.tune(SPEC, target=TARGET, trials=3, db=tmp_path / "t.db", **options).tasks
        return task

    return run


@pytest.fixture
def server(tmp_path):
    program = "from tuner.cli.main import main; main()"
    with subprocess.Popen(
        [sys.executable, "-c", program, "serve", "--host", "127.0.0.1", "--port", "0"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            found = (re.search(r"127\.0\.0\.1:\d+", line) for line in process.stdout)
            yield f"rpc://{next(filter(None, found))[0]}"
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_a_driver_is_timed_here(tune):
    task = tune(driver=DRIVER)
    assert (task.failures, task.cycles) == (0, None)
    assert 0 < task.seconds < 1
    assert re.search(r"\+driver-[0-9a-f]{8}$", task.device)


def test_a_driver_is_timed_over_rpc(tune, server):
    task = tune(driver=DRIVER, device=server, device_name="board")
    assert (task.device, task.trials, task.failures) == ("board", 3, 0)
    assert task.seconds > 0


def test_a_wrong_driver_is_caught(tune, tmp_path):
    (tmp_path / "wrong.c").write_text(DRIVER.read_text().replace("] += sum", "] -= sum"))
    task = tune(driver=tmp_path / "wrong.c")
    assert (task.failures, task.space) == (2, "baseline")
    assert "elements of the output are wrong" in task.error


def measurer_with(folder, after_each_store):
    """The statement goes at the end of the example driver's `dma_output`."""
    store = "src_stride, 0, 0, 0, 0);"
    text = "#include <stdlib.h>\n" + DRIVER.read_text().replace(store, store + after_each_store)
    (folder / "mine.c").write_text(text)
    options = DeviceOptions(driver=folder / "mine.c")
    return open_measurer(target=TARGET, devices=[], threads=1, seed=0, options=options)


def task_and_points(target, count):
    task = load_workload(SPEC, {}).tasks[0].task
    (selection,) = SpaceOptions.parse("auto", target).select([task], target)
    ((choice, space),) = selection.chosen.items()
    return task, [Point(choice, each) for each in itertools.islice(space.first_guesses(), count)]


WRONG_AFTER_ONE_CALL = """
  static void *first_place; static int calls;
  if (!first_place) first_place = dst;
  calls += dst == first_place;
  if (calls > 1) *(float *)dst += 1;
"""


def test_outputs_are_checked_again_after_timing(tmp_path):
    with measurer_with(tmp_path, WRONG_AFTER_ONE_CALL) as measurer:
        task, points = task_and_points(measurer.target, 1)
        (outcome,) = measurer.measure(task, points)
    assert outcome.status == "wrong"
    with measurer_with(tmp_path, WRONG_AFTER_ONE_CALL) as measurer:
        # This checks only the first call.
        assert measurer.compare(task, [outcome.candidate], seconds=0)[0].status == "ok"


# Each kernel's library has its own copy of the driver, and so its own `own_name`.
CRASHES_WHEN_INTERLEAVED = """
  static char own_name[32];
  if (own_name[0] && strcmp(own_name, getenv("LAST_TO_RUN"))) abort();
  if (!own_name[0]) setenv("LAST_TO_RUN", gcvt(rand(), 12, own_name), 1);
"""


def test_a_fault_in_interleaved_timing_is_only_the_culprits(tmp_path):
    with measurer_with(tmp_path, CRASHES_WHEN_INTERLEAVED) as measurer:
        task, points = task_and_points(measurer.target, 2)
        measured = list(measurer.measure(task, points))
    with measurer_with(tmp_path, CRASHES_WHEN_INTERLEAVED) as measurer:
        compared = measurer.compare(task, [each.candidate for each in measured], seconds=0)
    assert [each.status for each in measured] == ["ok", "ok"]
    assert [each.status for each in compared] == ["crash", "ok"]


@pytest.mark.parametrize(
    ("text", "message"), [("int broken(", "mine.c:1"), ("void other(void) {}", "not defined")]
)
def test_a_driver_that_does_not_build_is_bad_input(tune, tmp_path, text, message):
    (tmp_path / "mine.c").write_text(text)
    with pytest.raises(InputError, match=f"does not build.*{message}"):
        tune(driver=tmp_path / "mine.c")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "local"}, "needs the accelerator's driver"),
        ({"device": "gpu"}, "give sim"),
        ({"device": "sim", "driver": DRIVER}, "takes the simulator's place"),
        ({"device": ["sim", "local"]}, "give one kind"),
        ({"driver": EXAMPLES / "none.c"}, "there is no file"),
        ({"cc": "no-such-compiler"}, "is not a program"),
    ],
)
def test_bad_options(tune, options, message):
    with pytest.raises(InputError, match=message):
        tune(**options)
