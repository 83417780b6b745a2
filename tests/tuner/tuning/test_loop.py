"""The loop's use of its budget. All is real but the device, whose work moves a scripted clock."""

from types import SimpleNamespace

import pytest

from db import open_store
from search_spaces.candidate import Candidate
from search_spaces.variants import DIRECT
from tuner.schedules.outcomes import Outcome
from tuner.schedules.spaces import SpaceOptions
from tuner.schedules.targets import open_target
from tuner.search.budget import Budget
from tuner.search.samplers import sampler_factory
from tuner.tuning import loop, rebenchmark
from tuner.tuning.planning import Planner
from tuner.workloads.loading import load_workload


class ScriptedMeasurer:
    """A trial takes one second, and a comparison none."""

    width, unit = 4, "seconds"

    def __init__(self):
        self.target = open_target("haswell", 1)
        self.now, self.batches = 0, []

    def measure(self, task, points, **_):
        self.now += len(points)
        self.batches += [len(points)] if points else []
        trace = Candidate(DIRECT, "[]")
        return [Outcome(i, "ok", trace, (1e-6,)) for i in range(len(points))]

    def build_ahead(self, wanted, deadline):
        list(wanted)

    def compare(self, task, candidates, seconds):
        return [Outcome(i, "ok", each, (1e-6,) * 3) for i, each in enumerate(candidates)]


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    def tune(count, budget, kept_back=0):
        measurer = ScriptedMeasurer()
        for module in (loop, rebenchmark):
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: measurer.now))
        workloads = [load_workload(f"matmul:m={32 + i},n=32,k=32", {}) for i in range(count)]
        with open_store(tmp_path / "tuner.db", create=True) as store:
            for workload in workloads:
                store.add_source(workload.source)
            where = {"target": measurer.target.key, "device": "here", "threads": 1}
            sources = [workload.source.key for workload in workloads]
            run = store.start_run(sources=sources, search="random", seed=0, versions={}, **where)
            planner = Planner(store, measurer.target, "here", sampler_factory("random"), 0)
            tasks = planner.plan(workloads, SpaceOptions.parse("auto", measurer.target))
            loop.TuningLoop(store, run, measurer, budget, 0, lambda _: None, kept_back).run(tasks)
        return measurer

    return tune


def test_time_is_kept_for_a_model_once_every_task_has_a_schedule(tuned):
    """The final re-benchmark is left another second."""
    assert tuned(2, Budget(seconds=20), kept_back=8).now == 11


def test_no_time_is_kept_for_a_model_that_cannot_be_built_yet(tuned):
    assert tuned(8, Budget(seconds=12), kept_back=8).now == 8


def test_batches_grow_as_single_trials_come_to_tell_less(tuned):
    assert tuned(1, Budget(trials=30)).batches == [1, 1, 4, 4, 4, 4, 8, 4]


def test_the_last_batch_fits_the_time_left(tuned):
    assert tuned(1, Budget(seconds=25.5)).batches == [1, 1, 4, 4, 4, 4, 5, 1]
