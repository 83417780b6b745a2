import contextlib
import os
import signal
import time
from types import SimpleNamespace

import psutil
import pytest
from tvm import te, tirx
from tvm.script import tirx as T

from search_spaces import ir
from search_spaces.candidate import Candidate
from search_spaces.task import Task
from search_spaces.variants import DIRECT
from tuner.errors import InputError, ScheduleError
from tuner.measure import runner
from tuner.measure.builder import LocalPool
from tuner.measure.devices import device_name
from tuner.measure.local.device import LocalDevice
from tuner.measure.measurer import Measurer, open_measurer
from tuner.measure.options import DeviceOptions
from tuner.measure.untuned_slice import slice_of
from tuner.schedules.outcomes import ESTIMATED_BASELINE, Point
from tuner.schedules.spaces import BASELINE, SpaceChoice
from tuner.schedules.targets import open_target
from tuner.system import machine_lock, workers
from tuner.system.faults import DeviceLost
from tuner.system.limits import Limits, Stop
from tuner.system.machine import available_cores
from tuner.workloads.loading import load_workload


def opened(**options):
    return open_measurer(**{"target": None, "devices": [], "threads": 2, "seed": 0, **options})


@pytest.fixture
def measurer():
    with opened() as measurer:
        yield measurer


def measure(measurer, *arguments, **options):
    return sorted(measurer.measure(*arguments, **options), key=lambda outcome: outcome.index)


def worker_processes():
    return psutil.Process(workers._zygote.process.pid).children()


def test_points_and_their_candidates_are_measured(measurer, task, tiled):
    points = [Point(BASELINE, {}), tiled(8), tiled(8, pack=True), tiled(7, parallel=True)]
    outcomes = measure(measurer, task, points)
    assert [(o.index, o.status, o.error) for o in outcomes] == [(i, "ok", None) for i in range(4)]
    assert all(0 < seconds < 1 for outcome in outcomes for seconds in outcome.timings)
    assert outcomes[2].candidate.program(task, measurer.target).prepare is not None
    with opened(threads=1) as other:
        replayed = measure(other, task, [outcome.candidate for outcome in outcomes])
    assert [(o.status, o.candidate) for o in replayed] == [("ok", o.candidate) for o in outcomes]


@T.prim_func(s_tir=True)
def count_up(a: T.Buffer((64,), "float32"), counts: T.Buffer((64,), "float32")):
    for i in range(64):
        with T.sblock("count"):
            v = T.axis.spatial(64, i)
            while counts[v] < a[v] * a[v] * T.float32(9):
                counts[v] = counts[v] + T.float32(1)


def test_a_function_that_updates_its_argument_in_a_while_loop_is_measured(measurer):
    task = Task.of(count_up)
    (outcome,) = measure(measurer, task, [Point(BASELINE, {})])
    assert (outcome.status, outcome.error) == ("ok", None)
    assert measurer.compare(task, [outcome.candidate], seconds=0)[0].status == "ok"


def test_identical_programs_are_timed_once(measurer, task, tiled):
    first, second, other = measure(measurer, task, [tiled(8), tiled(8, unused=1), tiled(4)])
    (later,) = measure(measurer, task, [tiled(8, unused=2)])
    assert first.timings == second.timings == later.timings != other.timings


def test_a_clear_loser_runs_once(measurer, task, faulty):
    (outcome,) = measure(measurer, task, [faulty("slow")], best=1e-4)
    assert len(outcome.timings) == 1
    assert outcome.timings[0] >= 0.1


FAULTS = {
    "raise": ("build_error", "sample_spaces.py, line "),
    "reject": ("build_error", "too many registers"),
    "segfault in python": ("crash", "scheduling: crashed (Segmentation fault"),
    "exit": ("crash", "exited with status 3"),
    "allocate": ("build_error", "ran out of memory"),
    "unbuildable": ("build_error", ""),
    "missing symbol": ("build_error", "calls no_such_function"),
    "drop a term": ("wrong", "1,920 of 1,920 elements"),
    "skip a column": ("wrong", "48 of 1,920 elements of the output are wrong; at [0, 39] got nan"),
    "overrun": ("wrong", "wrote past the end of argument"),
    "change an input": ("wrong", "changed its input, argument a"),
    "segfault": ("crash", "running: crashed (Segmentation fault"),
}


def test_each_fault_is_its_own_outcome_and_the_rest_go_on(measurer, task, tiled, faulty, capfd):
    points = [faulty("print"), *map(faulty, FAULTS), tiled(8)]
    first, *failed, last = measure(measurer, task, points)
    assert first.status == last.status == "ok"
    for (fault, (status, text)), outcome in zip(FAULTS.items(), failed, strict=True):
        assert (fault, outcome.status, outcome.timings) == (fault, status, ())
        assert text in outcome.error
        assert 0 < len(outcome.error) < 450
        assert outcome.rejected == (fault == "reject")
    assert [o.candidate is not None for o in failed] == [False] * 5 + [True] * 7
    assert capfd.readouterr() == ("", "")


def test_a_hung_kernel_times_out(task, tiled, faulty):
    with opened(options=DeviceOptions(Limits(least_run=1.5))) as measurer:
        hung, fine = measure(measurer, task, [faulty("hang"), tiled(8)], best=1e-5)
    assert (hung.status, hung.error) == ("timeout", "running: did not end within 1.5 s")
    assert fine.status == "ok"


def test_a_hung_space_times_out(task, faulty):
    with opened(options=DeviceOptions(Limits(schedule=0.3))) as measurer:
        (hung,) = measure(measurer, task, [faulty("hang in python")])
    assert (hung.status, hung.error) == ("timeout", "scheduling: did not end within 0.3 s")


def test_a_hung_build_times_out(task, tiled):
    device = LocalDevice(Limits())
    device.compiler = SleepingCompiler()
    with Measurer(open_target(None, 1), [device], LocalPool(1), 0, Limits(build=0.3)) as measurer:
        (hung,) = measure(measurer, task, [tiled(8)])
    assert (hung.status, hung.error) == ("timeout", "building: did not end within 0.3 s")
    assert hung.candidate is not None


class SleepingCompiler:
    def __reduce__(self):
        return time.sleep, (600,)


def test_a_worker_that_fills_memory_is_ended(measurer, task, faulty, monkeypatch):
    monkeypatch.setattr(workers, "memory_limit", lambda: 2**29)
    (outcome,) = measure(measurer, task, [faulty("fill memory")])
    assert outcome.status == "crash"
    assert "ran out of memory" in outcome.error


OWN_INTRINSIC = """
from tvm import s_tir
from tvm.script import tirx as T
from search_spaces import SearchSpace

@T.prim_func(s_tir=True)
def double(a: T.handle, b: T.handle):
    A = T.match_buffer(a, (8,), offset_factor=1)
    B = T.match_buffer(b, (8,), offset_factor=1)
    with T.sblock("root"):
        T.reads(A[0:8])
        T.writes(B[0:8])
        for i in range(8):
            with T.sblock("double"):
                v = T.axis.spatial(8, i)
                B[v] = A[v] * T.float32(2)

s_tir.TensorIntrin.register("measurer_test_double", double, double, override=True)

class Own(SearchSpace):
    name = "own"

    def schedule(self, builder, params):
        (loop,) = builder.get_loops(builder.get_sblock("stage0"))
        builder.tensorize(builder.split(loop, [None, 8])[1], "measurer_test_double")
"""


def test_a_stored_trace_finds_the_users_own_intrinsic(tmp_path):
    a = te.placeholder((32,))
    task = Task.of(te.create_prim_func([a, te.compute((32,), lambda i: a[i] * 2.0)]))
    (tmp_path / "own.py").write_text(OWN_INTRINSIC)
    with opened() as measurer:
        choice = SpaceChoice("Own", tmp_path / "own.py")
        choice.stored_as(measurer.target)  # reads the file here too, as the tuning loop does
        (found,) = measure(measurer, task, [Point(choice, {})])
    with opened() as measurer:
        (again,) = measurer.compare(task, [found.candidate], seconds=0)
    assert (found.error, again.error) == (None, None)
    assert "measurer_test_double" in again.candidate.trace


def test_a_damaged_trace_is_a_build_error(measurer, task):
    (outcome,) = measure(measurer, task, [Candidate(DIRECT, "{")])
    assert (outcome.status, outcome.candidate.trace) == ("build_error", "{")


def test_a_task_that_calls_a_missing_function_names_it(measurer):
    a = te.placeholder((4,))
    b = te.compute((4,), lambda i: tirx.call_extern("float32", "no_such_f", a[i]))
    task = Task.of(te.create_prim_func([a, b]))
    (outcome,) = measure(measurer, task, [Point(BASELINE, {})])
    assert outcome.status != "ok"
    assert "no_such_f" in outcome.error
    assert outcome.rejected, "the reference failed, so no trial is to be stored"
    with pytest.raises(ScheduleError, match="no trial is blamed"):
        measurer.compare(task, [outcome.candidate], seconds=1)


def test_kernels_are_timed_on_as_many_threads_as_an_export_starts(task, tiled):
    threads = available_cores()  # twice what TVM would start by itself
    with opened(threads=threads) as measurer:
        (outcome,) = measure(measurer, task, [tiled(7, parallel=True)])
        assert outcome.status == "ok"
        assert max(each.num_threads() for each in worker_processes()) == threads


def test_a_slice_of_untuned_code_does_its_share_and_stands_for_the_whole():
    task = load_workload("conv2d:c=64,h=30,w=30,k=64,r=3,pad=1,relu=1", {}).tasks[0].task
    program, share = slice_of(task)
    assert 0.5 < ir.count_stores(program.kernel.body) / 2**20 < 2 and share < 0.1
    # The simulator's cycles are the same however busy this machine is.
    task = load_workload("matmul:m=128,n=128,k=256,dtype=int8", {}).tasks[0].task
    with opened(target="gemmini") as simulator:
        estimate, whole = measure(simulator, task, [ESTIMATED_BASELINE, Point(BASELINE, {})])
    assert estimate.timings == pytest.approx(whole.timings, rel=0.01)


def test_work_cut_off_by_the_deadline_has_no_outcome(measurer, task, tiled, faulty):
    assert measure(measurer, task, [tiled(8)], deadline=time.monotonic()) == []
    points = [faulty("hang"), faulty("hang in python")]
    assert measure(measurer, task, points, deadline=time.monotonic() + 0.5) == []
    assert measure(measurer, task, points[:1], deadline=time.monotonic() + 0.5) == []
    assert measure(measurer, task, [tiled(8)])[0].status == "ok"


def test_a_caller_may_walk_away_from_a_batch(measurer, task, tiled, faulty):
    outcomes = measurer.measure(task, [faulty("reject"), faulty("hang in python")])
    assert next(outcomes).rejected
    assert measure(measurer, task, [tiled(8)])[0].status == "ok"
    assert list(outcomes) == []


def test_workers_that_die_while_idle_are_no_candidates_fault(measurer, task, tiled):
    measure(measurer, task, [tiled(8)])
    killed = worker_processes()
    for process in killed:
        process.send_signal(signal.SIGKILL)
    assert [o.status for o in measure(measurer, task, [tiled(4), tiled(2)])] == ["ok", "ok"]


def test_a_worker_killed_at_work_is_no_candidates_fault(measurer, task, faulty, tmp_path):
    (outcome,) = measure(measurer, task, [faulty("killed once", marker=str(tmp_path / "killed"))])
    assert (tmp_path / "killed").exists()
    assert outcome.status == "ok"


def test_old_workers_are_replaced_and_none_outlives_the_measurer(task, tiled, monkeypatch):
    monkeypatch.setattr(workers, "CALLS_PER_WORKER", 1)
    with opened() as measurer:
        measure(measurer, task, [tiled(8)])
        before = set(worker_processes())
        assert [o.status for o in measure(measurer, task, [tiled(4)])] == ["ok"]
        assert before and not before & set(worker_processes())
    assert worker_processes() == []


def test_waiting_for_another_tuner_is_not_a_timeout(task, tiled, skip_time, monkeypatch):
    exchange, other_tuner, events = workers._Process.exchange, contextlib.ExitStack(), []

    def wait_for_the_lock(_):
        skip_time(1000)
        events.append("waited")
        other_tuner.close()

    def noting_the_limit(process, seconds, stop, request):
        if request[0] is runner.check:
            events.append(seconds)
        return exchange(process, seconds, stop, request)

    clock = SimpleNamespace(monotonic=time.monotonic, sleep=wait_for_the_lock)
    monkeypatch.setattr(machine_lock, "time", clock)
    monkeypatch.setattr(workers._Process, "exchange", noting_the_limit)
    with other_tuner, opened(options=DeviceOptions(Limits(least_run=300))) as measurer:
        other_tuner.enter_context(machine_lock.hold(Stop(), exclusive=False))
        (outcome,) = measure(measurer, task, [tiled(8)], best=1)
    assert (events[0], events[-1], outcome.status) == ("waited", 320, "ok")


def test_compare_times_in_rounds_and_one_that_fails_does_so_alone(measurer, task, tiled, faulty):
    points = [tiled(8, pack=True), tiled(4), faulty("segfault"), faulty("drop a term")]
    first, second, *_ = measure(measurer, task, points)
    # These two have no trace that makes them, so their builds stand in under made-up ones.
    job, candidates = measurer._job(task), [Candidate(DIRECT, "crash"), Candidate(DIRECT, "wrong")]
    for candidate, point in zip(candidates, points[2:], strict=True):
        measurer._builder.keep(job, candidate, measurer._builder.build(job, point, Stop()).result)
    asked = [first.candidate, *candidates, second.candidate, Candidate(DIRECT, "{")]
    outcomes = measurer.compare(task, asked, seconds=0)
    assert [o.status for o in outcomes] == ["ok", "crash", "wrong", "ok", "build_error"]
    assert [(o.index, o.candidate) for o in outcomes] == list(enumerate(asked))
    assert len(outcomes[0].timings) == len(outcomes[3].timings) == 5
    assert measurer.compare(task, [], seconds=0) == []


def test_a_kernel_that_is_wrong_only_on_hard_inputs_cannot_win(measurer, task, tiled, faulty):
    points = [tiled(8, pack=True), faulty("saturate")]
    first, second = measure(measurer, task, points)
    assert first.status == second.status == "ok"
    job, candidate = measurer._job(task), Candidate(DIRECT, "saturates")
    measurer._builder.keep(job, candidate, measurer._builder.build(job, points[1], Stop()).result)
    right, wrong = measurer.compare(task, [first.candidate, candidate], seconds=0.2)
    assert (right.status, wrong.status) == ("ok", "wrong")
    assert wrong.error.startswith("on extreme inputs: ")


class Flaky(LocalDevice):
    """A device that runs while others build, and is lost after some runs."""

    shares_cores = False

    def __init__(self, runs):
        super().__init__(Limits())
        self.runs = runs

    def run(self, *arguments):
        self.runs -= 1
        if self.runs < 0:
            raise DeviceLost("unplugged")
        return super().run(*arguments)


def test_work_moves_from_a_lost_device_to_the_others(task, tiled):
    devices = [Flaky(0), Flaky(3)]
    with Measurer(open_target(None, 1), devices, LocalPool(1), 0, Limits()) as measurer:
        outcomes = measure(measurer, task, [tiled(2), tiled(4), tiled(8)])
        assert [outcome.status for outcome in outcomes] == ["ok"] * 3
        with pytest.raises(DeviceLost):
            measure(measurer, task, [tiled(5)])


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"threads": 0}, "--threads is 0"),
        ({"devices": ["gpu"]}, "'gpu' cannot run .*; give local"),
        ({"target": "sifive-u74"}, "cannot run riscv64"),
    ],
)
def test_bad_options_are_refused(options, text):
    with pytest.raises(InputError, match=text):
        opened(**options)


def test_a_target_needs_its_cpu_flags(monkeypatch):
    if not open_target(None, 1).cpu.required_flags:
        pytest.skip("this CPU's flags are not known")
    monkeypatch.setattr("tuner.measure.local.device.host_flags", lambda: frozenset({"fpu"}))
    with pytest.raises(InputError, match="this machine lacks"):
        opened()


def test_defaults_come_from_the_device():
    with opened(threads=None, devices=[" Local"]) as measurer:
        assert 1 <= measurer.target.threads <= os.cpu_count()
        assert measurer.device_name == device_name(None, measurer.target)
        assert measurer.unit == "seconds"
