import random
from dataclasses import asdict, replace

import pytest
import refit_costs

from db import open_store
from db.records import Scope, TrialRecord
from search_spaces.cpu.contraction import ContractionSpace
from search_spaces.cpu.cost_constants import FITTED
from search_spaces.cpu.winograd_space import WinogradSpace
from tuner.schedules.targets import open_target
from tuner.workloads.loading import load_workload

SPACES = [
    (ContractionSpace, "matmul:m=48,n=96,k=192"),
    (ContractionSpace, "matmul:m=64,n=128,k=40"),
    (ContractionSpace, "conv2d:c=32,h=14,w=14,k=48,r=1"),
    (WinogradSpace, "conv2d:c=32,h=12,w=12,k=64,r=3,pad=1"),
    (WinogradSpace, "conv2d:c=128,h=14,w=14,k=64,r=3,pad=1"),
]
CHANGED = {
    "step_latency": 6.5,
    "repacked_element": 1.6,
    "block_epilogue_vector": 5,
    "winograd_step_latency": 3.2,
}


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """Timings are the estimates under CHANGED with 1% of noise, at a clock rate for each task."""
    path, rng = tmp_path_factory.mktemp("refit") / "tuner.db", random.Random(0)
    target, truth = open_target("haswell", 1), replace(FITTED, **CHANGED)
    hardware = {"target": target.key, "device": "made up", "threads": 1}
    with open_store(path, create=True) as store:
        for kind, spec in SPACES:
            workload = load_workload(spec, {})
            (distinct,) = workload.tasks
            store.add_source(workload.source)
            run = store.start_run(
                sources=[workload.source.key], search="random", seed=0, versions={}, **hardware
            )
            space, period = kind(distinct.task, target), rng.uniform(2e-10, 6e-10)
            choices = space.parameters.items()
            points = ({name: rng.choice(values) for name, values in choices} for _ in range(600))
            for point in space.legal_points(points)[:40]:
                seconds = space.estimate(point, truth) * period * rng.lognormvariate(0, 0.01)
                record = TrialRecord(
                    kind.name, str(kind.version), point, "ok", True, trace="[]", timings=(seconds,)
                )
                store.add_trial(run, Scope(distinct.record.workload_id, **hardware), record)
    return path


@pytest.fixture(scope="module")
def measured(database):
    with open_store(database, create=False) as store:
        return refit_costs.read_trials(store, 100, random.Random(0))


def test_the_fit_recovers_changed_constants(measured):
    fitted = refit_costs.refit(measured)
    assert {name: getattr(fitted, name) for name in CHANGED} == pytest.approx(CHANGED, rel=0.15)
    assert refit_costs.rms_error(measured, fitted) < 0.015
    assert refit_costs.rms_error(measured, FITTED) > 0.05
    assert fitted.parallel_launch == FITTED.parallel_launch, "no trial used threads"


def test_a_threshold_is_found(measured):
    truth = replace(FITTED, winograd_block_l2_threshold=0.25)
    exact = [replace(each, seconds=each.estimates(truth)) for each in measured[-2:]]
    assert refit_costs.refit(exact).winograd_block_l2_threshold == 0.25


@pytest.mark.parametrize(("share", "count"), [(0.01, 1), (0.4, 2), (0.99, 4)])
def test_a_task_is_held_out_whole(measured, share, count):
    sides = refit_costs.hold_out(measured * 2, share, random.Random(0))
    training, held_out = ({each.workload_id for each in side} for side in sides)
    assert (len(training), len(held_out)) == (len(SPACES) - count, count)
    assert training.isdisjoint(held_out)


def test_the_script_prints_the_held_out_error_and_every_constant(database, capsys):
    refit_costs.main([str(database), "--trials", "15"])
    lines = filter(None, capsys.readouterr().out.splitlines())
    rows = {name.strip(): cells for _, name, *cells in (line.split("|") for line in lines)}
    tasks, trials, before, after = map(float, rows["Held out"][:4])
    assert (tasks, trials) == (1, 15)
    assert after < before
    assert rows.keys() >= asdict(FITTED).keys()


def test_a_database_without_trials_is_refused(tmp_path):
    open_store(tmp_path / "empty.db", create=True).close()
    with pytest.raises(SystemExit, match="tune more"):
        refit_costs.main([str(tmp_path / "empty.db")])
