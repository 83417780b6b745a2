import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tuner.system import workers
from tuner.system.faults import Fault
from tuner.system.limits import Stop

# No `__main__` guard, as in a notebook or a hasty script.
SCRIPT = """
import sys
from pathlib import Path
import db, tuner
sys.path.insert(0, "")  # where the user's db.py is
from tuner.system.workers import prewarm
prewarm()
del sys.path[0]
assert "tvm" not in sys.modules
from tvm import te, topi
from search_spaces.task import Task
from tuner.system import machine_lock
from tuner.measure.measurer import open_measurer
from tuner.schedules.outcomes import Point
from tuner.schedules.spaces import SpaceChoice

machine_lock.GATE, machine_lock.CORES = "GATE", "CORES"
a, b = te.placeholder((48, 32)), te.placeholder((32, 40))
task = Task.of(te.create_prim_func([a, b, topi.matmul(a, b)]))
params = {"fault": "announce and hang", "folder": "hanging"}
try:
    with open_measurer(target=None, devices=[], threads=2, seed=0) as measurer:
        print(*measurer.measure(task, [Point(SpaceChoice("Faulty", Path(sys.argv[1])), params)]))
except KeyboardInterrupt:
    sys.exit(130)
"""


def until(condition):
    give_up = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("sent", "moment"),
    [
        (signal.SIGINT, "hung"),
        (signal.SIGTERM, "hung"),
        (signal.SIGKILL, "hung"),
        (signal.SIGKILL, "starting"),
    ],
)
def test_nothing_outlives_the_tuner(sent, moment, tmp_path):
    (tmp_path / "tmp").mkdir()
    for name in ("db.py", "tuner.py", "numpy.py"):
        (tmp_path / name).write_text("raise SystemExit('the wrong module')")
    with subprocess.Popen(
        [
            sys.executable,
            "-P",
            "-c",
            SCRIPT,
            Path(__file__).parents[1] / "measure/sample_spaces.py",
        ],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(tmp_path / "tmp")},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as tuner:
        try:
            reached = (tmp_path / "hanging").exists
            reached = reached if moment == "hung" else psutil.Process(tuner.pid).children
            until(lambda: tuner.poll() is not None or reached())
            assert tuner.poll() is None, tuner.stdout.read()
            started = psutil.Process(tuner.pid).children(recursive=True)
            os.killpg(tuner.pid, sent)  # as a terminal does
            assert tuner.communicate(timeout=120)[0] == b""
        finally:
            tuner.kill()
    assert tuner.returncode == (130 if sent == signal.SIGINT else -sent)
    assert len(started) >= (3 if moment == "hung" else 1)
    until(lambda: all(map(is_gone, started)))
    assert list((tmp_path / "tmp").iterdir()) == []


def test_a_worker_sees_the_tuners_present_folder_and_environment(tmp_path, monkeypatch):
    workers.prewarm()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SET_LATE", "yes")
    with workers.Worker({"OWN": "too"}) as worker:
        assert worker.call(60, Stop(), os.getcwd) == str(tmp_path)
        found = [worker.call(60, Stop(), os.getenv, name) for name in ("SET_LATE", "OWN")]
    assert found == ["yes", "too"]


def test_what_a_worker_starts_ends_with_it():
    with workers.Worker() as worker:
        pid = worker.call(60, Stop(), os.spawnlp, os.P_NOWAIT, "sleep", "sleep", "600")
        child = psutil.Process(pid)
    until(lambda: is_gone(child))


def test_a_crash_carries_the_last_words_of_the_process():
    with workers.Worker() as worker, pytest.raises(Fault, match=r"Aborted.*: LLVM ERROR: no$"):
        worker.call(60, Stop(), exec, "import os; os.write(2, b'LLVM ERROR: no'); os.abort()")


def test_workers_come_again_after_their_source_is_ended():
    with workers.Worker() as worker:
        before = worker.call(60, Stop(), os.getppid)
        workers._zygote.process.terminate()
        workers._zygote.process.wait()
        worker.start(Stop())
        assert worker.call(60, Stop(), os.getppid) != before


def test_time_in_which_other_programs_have_the_core_is_not_the_workers():
    work = "import time\nend = time.process_time() + 0.2\nwhile time.process_time() < end: pass"
    core = {min(os.sched_getaffinity(0))}
    with workers.Worker() as worker:
        worker.call(60, Stop(), os.sched_setaffinity, 0, core)
        others = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(5)]
        try:
            for each in others:
                os.sched_setaffinity(each.pid, core)
            assert worker.call(0.7, Stop(), exec, work, {}) is None
        finally:
            for each in others:
                each.kill()
                each.wait()
