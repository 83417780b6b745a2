import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tuner
from tuner.errors import InputError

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
