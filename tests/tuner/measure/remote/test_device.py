"""Measuring on each kind of server gives what measuring here does."""

import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from tvm import te, topi

from search_spaces.cpu.hardware import host_cpu
from search_spaces.task import Task
from tuner.errors import InputError
from tuner.measure.builder import LocalPool
from tuner.measure.measurer import Measurer, open_measurer
from tuner.measure.options import DeviceOptions
from tuner.measure.remote.devices import open_remote_cpus
from tuner.schedules.outcomes import Point
from tuner.schedules.spaces import BASELINE
from tuner.schedules.targets import open_target
from tuner.system.limits import Limits
from tuner.system.machine import available_cores

WRONG = ["drop a term", "skip a column", "overrun", "change an input"]


@pytest.fixture(params=["ours", "stock", "minimal"])
def server(request):
    return request.getfixturevalue(request.param)


def test_kernels_are_checked_timed_and_compared(server, connect, measure, task, tiled):
    measurer = connect(server, threads=2)
    outcomes = measure(measurer, tiled(8, pack=True), tiled(4, parallel=True), tiled(1))
    assert [each.status for each in outcomes] == ["ok"] * 3
    assert all(each.timings and 0 < min(each.timings) < 1 for each in outcomes)
    compared = measurer.compare(task, [each.candidate for each in outcomes], seconds=0)
    assert [(each.status, len(each.timings)) for each in compared] == [("ok", 5)] * 3
    assert measurer.target.key == host_cpu().key


def test_wrong_kernels_are_described_as_they_are_locally(ours, connect, measure, faulty, tiled):
    # A right kernel comes first, so that its approved output is there to be mistaken for theirs.
    points = [tiled(8), *map(faulty, WRONG)]
    with open_measurer(target=None, devices=[], threads=1, seed=0) as local:
        wanted = [(each.status, each.error) for each in measure(local, *points)]
    measurer = connect(ours)
    found = [(each.status, each.error) for point in points for each in measure(measurer, point)]
    assert found == wanted
    assert [status for status, _ in found] == ["ok", *["wrong"] * 4]


def test_a_stock_server_outlives_a_crash_and_a_hang(stock, connect, measure, faulty, tiled):
    faults = ["segfault", "abort", "exit in kernel", "hang", "missing symbol"]
    measurer = connect(stock, least_run=0.4)
    *failed, last = measure(measurer, *map(faulty, faults), tiled(8))
    assert [(each.status, each.error) for each in failed] == [
        ("crash", "running: crashed (Segmentation fault)"),
        ("crash", "running: crashed (Aborted)"),
        ("crash", "running: exited"),
        ("timeout", failed[3].error),
        ("build_error", "the device cannot load it: undefined symbol: no_such_function"),
    ]
    assert last.status == measure(measurer, tiled(4))[0].status == "ok"


def test_a_kernel_that_kills_its_session_does_not_end_the_run(
    ours, connect, measure, faulty, tiled
):
    killer, other = measure(connect(ours), faulty("killed in kernel"), tiled(8))
    assert (killer.status, other.status) == ("crash", "ok")
    assert "each of the 3 times" in killer.error


def test_the_time_is_the_kernels_own(ours, connect, measure, faulty):
    (outcome,) = measure(connect(ours), faulty("slow"))
    assert 0.1 <= min(outcome.timings) < 5


@pytest.mark.parametrize("threads", [1, 3])
def test_the_thread_count_is_applied_on_the_device(minimal, connect, statuses, tiled, threads):
    measurer = connect(minimal, threads=threads)
    assert statuses(measurer, tiled(8)) == ["ok"]
    (session,) = psutil.Process(minimal.process.pid).children()
    before = session.num_threads()
    assert statuses(measurer, tiled(8, parallel=True)) == ["ok"]
    assert session.num_threads() - before == min(threads, available_cores()) - 1


def test_inputs_are_uploaded_once(ours, network_to, connect, statuses, tiled):
    a, b = te.placeholder((8, 8192), name="a"), te.placeholder((8192, 40), name="b")
    large = Task.of(te.create_prim_func([a, b, topi.matmul(a, b)]), constants=[1])
    network = network_to(ours)
    measurer = connect(network)
    for tile in (4, 8, 10):
        assert statuses(measurer, tiled(tile), tiled(tile * 2), task=large) == ["ok"] * 2
    (uploaded,) = network.uploaded
    assert 1 < uploaded / (48 * 8192 * 4) < 1.5


def test_a_kernel_is_measured_while_others_build(ours, connect, task, faulty, tiled):
    outcomes = connect(ours, schedule=600).measure(task, [tiled(8), faulty("hang in python")])
    assert next(outcomes).status == "ok"


def test_the_name_survives_a_change_of_address_and_server(ours, stock, minimal, connect):
    names = set()
    for server in (ours, stock, minimal, f"rpc://localhost:{ours.port}"):
        with connect(server) as measurer:
            names.add(measurer.device_name)
    (name,) = names
    assert "127.0.0.1" not in name
    assert connect(ours, name="lab-pi5").device_name == "lab-pi5"


def test_several_devices_measure_at_once(ours, minimal, connect, statuses, faulty, tmp_path):
    # Each kernel waits for the other to have started.
    first, second = str(tmp_path / "first"), str(tmp_path / "second")
    points = faulty("meet", own=first, other=second), faulty("meet", own=second, other=first)
    assert statuses(connect(ours, minimal, least_run=30), *points) == ["ok", "ok"]


def test_unlike_devices_are_refused_together(lab, ours, connect):
    if len(cpus := os.sched_getaffinity(0)) < 2 or not shutil.which("taskset"):
        pytest.skip("needs two cores and taskset")
    smaller = lab.minimal(launcher=["taskset", "-c", min(cpus)])
    with pytest.raises(InputError, match=r"not alike.* x1 .*a run of its own"):
        connect(ours, smaller, name="same")
    assert connect(smaller, threads=None).target.threads == 1


def test_a_target_that_the_device_cannot_run_is_refused(server, connect):
    with pytest.raises(InputError, match=r"the device is \w+, so it cannot run riscv64"):
        connect(server, target="sifive-u74")


def test_a_missing_instruction_is_found_by_running(lab, connect, statuses, tiled):
    if platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"):
        pytest.skip("needs qemu-user on x86")
    # The emulator shows this machine's /proc/cpuinfo, which lists what it cannot run.
    old = lab.minimal(launcher=["qemu-x86_64", "-cpu", "Nehalem"])
    with pytest.raises(InputError, match=r"cannot run x86_64 haswell.*Illegal instruction"):
        connect(old, target="haswell")
    assert statuses(connect(old, target="nehalem"), tiled(8)) == ["ok"]


def test_a_compiler_that_does_not_suit_is_named(ours, minimal, connect):
    with pytest.raises(InputError, match="'no-such-cc' is not a program"):
        connect(minimal, cc="no-such-cc")
    if shutil.which("riscv64-linux-gnu-gcc"):
        with pytest.raises(InputError, match="compiles for riscv64"):
            connect(ours, cc="riscv64-linux-gnu-gcc")
        with pytest.raises(InputError, match=r"cannot load a library for riscv64.*--cc"):
            connect(minimal, cc="riscv64-linux-gnu-gcc")


HANDWRITTEN = """
int __tvm_ffi_kernel(void *self, char *arguments, int count, void *result) {
  float *a = **(float ***)(arguments + 8), *b = **(float ***)(arguments + 24);
  float *c = **(float ***)(arguments + 40);
  for (int i = 0; i < 48 * 40; i++) {
    c[i] = 0;
    for (int k = 0; k < 32; k++) c[i] += a[i / 40 * 32 + k] * b[k * 40 + i % 40];
  }
  return 0;
}
"""
FAILING = """
void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message);
int __tvm_ffi_kernel(void *self, char *arguments, int count, void *result) {
  TVMFFIErrorSetRaisedFromCStr("RuntimeError", "the unit is on fire");
  return -1;
}
"""


@pytest.mark.parametrize(
    ("source", "form", "status", "error"),
    [
        (HANDWRITTEN, "-shared", "ok", None),
        (HANDWRITTEN, "-c", "ok", None),
        (FAILING, "-shared", "run_error", "the unit is on fire"),
    ],
    ids=["library", "object", "failing"],
)
def test_a_library_or_an_object_is_run(minimal, measure, source, form, status, error):
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-fPIC", form, "-xc", "-", "-o", f"{folder}/code"]
        subprocess.run(command, input=source.encode(), check=True)
        code = Path(folder, "code").read_bytes()

    class InProcess(LocalPool):
        def call(self, seconds, stop, function, *arguments):
            return function(*arguments)

    devices = open_remote_cpus([minimal.url], DeviceOptions())
    devices[0].compiler = lambda *_: code
    with Measurer(open_target(None, 1), devices, InProcess(1), 0, Limits()) as measurer:
        (outcome,) = measure(measurer, Point(BASELINE, {}))
    assert (outcome.status, outcome.error) == (status, error)
