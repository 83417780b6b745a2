"""Our SQL database as a MetaSchedule Database."""

import contextlib
import os
import weakref
from typing import Any

from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from db import Store, open_store
from db.records import Scope
from search_spaces.cpu.target import CpuTarget
from search_spaces.workarounds import tasks_being_tuned
from tuner.errors import InputError
from tuner.graph.task_graph import Workload
from tuner.measure.tvm_targets import cpu_target, stored_device
from tuner.metaschedule import verdicts
from tuner.schedules.lookups import Lookup, Report, why_missing
from tuner.schedules.results import candidate_of
from tuner.schedules.stock.conversion import (
    STOCK_SPACE,
    candidate_from_stock,
    with_portable_names,
    workload_of,
)
from tuner.schedules.stock.ranking import choose_for_stock, why_not_for_stock
from tuner.schedules.stock.recorder import Recorder, checked_trial, unchecked_trial

_EVERY = 2**31 - 1


@derived_object
class Database(ms.database.PyDatabase):
    """A MetaSchedule Database that keeps a stock run's trials and also serves `tuner tune`'s.

    `db` is as for `--db`. `device` is as for `--device`, or any name for the machine on which the
    runner measures. `target` is for calls outside a run that name none, such as `get_top_k`.
    Without it, they are answered for the last target named, or else for this machine.
    """

    def __init__(
        self,
        db: str | os.PathLike[str] | None = None,
        *,
        target: Any = None,
        device: str | None = None,
    ) -> None:
        self._given = None if target is None else cpu_target(target)
        self._latest: CpuTarget | None = None
        self._device = device
        self._device_names: dict[str, str] = {}
        self._store = open_store(None if db is None else os.fspath(db), create=True)
        self._recorder = Recorder(self._store, "metaschedule")
        self._workloads: dict[Any, Workload] = {}
        self._lookups: dict[str, Lookup] = {}
        self._close = weakref.finalize(self, _close, self._recorder, self._store)

    @property
    def report(self) -> Report:
        """What each function that has been looked up got, as by MetaScheduleApplyDatabase."""
        return Report(tuple(self._lookups.values()))

    def close(self) -> None:
        """Ends the stored runs now, and not when the program does."""
        self._close()

    def has_workload(self, mod: Any) -> bool:
        with contextlib.suppress(InputError):
            workload = self._workload(mod)
            scope = self._scope(workload, self._target(None))
            return scope in self._store.scopes([scope.workload_id])
        return False

    def commit_workload(self, mod: Any) -> Any:
        # Queries call this too, so a workload is stored only with its first trial.
        return ms.database.Workload(mod)

    def commit_tuning_record(self, record: Any) -> None:
        workload = self._workload(record.workload.mod)
        scope = self._scope(workload, self._target(record.target))
        schedule = s_tir.Schedule(record.workload.mod, seed=1)
        record.trace.apply_to_schedule(schedule, remove_postproc=False)
        candidate = candidate_from_stock(workload.tasks[0].task, schedule.trace)
        if outcome := verdicts.recall(scope, schedule.mod):
            trial = checked_trial(STOCK_SPACE, candidate, outcome)
        else:
            seconds = tuple(float(each) for each in record.run_secs or ())
            trial = unchecked_trial(STOCK_SPACE, candidate, seconds)
        self._recorder.add(workload.source, scope, trial)

    def get_top_k(self, workload: Any, top_k: int) -> list[Any]:
        with contextlib.suppress(InputError):
            return [record for record, _ in self._top(workload.mod, self._target(None), top_k)]
        return []

    def get_all_tuning_records(self) -> list[Any]:
        """Of the functions that this object has been shown: the database stores none."""
        modules = {each.source.key: module for module, each in self._workloads.items()}
        workloads = map(ms.database.Workload, modules.values())
        return [record for workload in workloads for record in self.get_top_k(workload, _EVERY)]

    def query_tuning_record(self, mod: Any, target: Any, workload_name: str | None = None) -> Any:
        name = str(workload_name or "main")
        try:
            workload, hardware = self._workload(mod), self._target(target)
        except InputError as error:
            self._lookups[name] = Lookup(name, None, miss=str(error))
            return None
        label, scope = workload.tasks[0].record.label, self._scope(workload, hardware)
        for record, trial in self._top(mod, hardware, 1):
            self._lookups[name] = Lookup(name, label, trial)
            return record
        reason = why_missing(self._store, scope)
        if (winner := self._store.best(scope)) and (lack := why_not_for_stock(winner)):
            reason = f"its schedules need {lack}; use tuner.relax.ApplySchedules"
        self._lookups[name] = Lookup(name, label, miss=reason)
        return None

    def __len__(self) -> int:
        return self._store.count_trials()

    def _top(self, mod: Any, target: CpuTarget, count: int) -> list[tuple[Any, Any]]:
        workload = self._workload(mod)
        task, scope = workload.tasks[0].task, self._scope(workload, target)
        found = []
        for choice in choose_for_stock(self._store, scope, task, target, count, unchecked=True):
            module, schedule = with_portable_names(task, candidate_of(choice.trial).trace, mod)
            record = ms.database.TuningRecord(
                schedule.trace,
                ms.database.Workload(module),
                list(choice.trial.record.timings),
                target.tvm_target,
                ms.arg_info.ArgInfo.from_entry_func(module),
            )
            found.append((record, choice.trial))
        return found

    def _workload(self, mod: Any) -> Workload:
        if mod not in self._workloads:
            self._workloads[mod] = workload_of(mod)
        return self._workloads[mod]

    def _target(self, named: Any) -> CpuTarget:
        if named is None and (running := tasks_being_tuned()):
            named = running[-1].ctx.target
        if named is None:
            return self._given or self._latest or cpu_target()
        self._latest = cpu_target(named)
        return self._latest

    def _scope(self, workload: Workload, target: CpuTarget) -> Scope:
        if target.key not in self._device_names:
            self._device_names[target.key] = stored_device(self._device, target)
        workload_id = workload.tasks[0].record.workload_id
        return Scope(workload_id, target.key, self._device_names[target.key], target.threads)


def _close(recorder: Recorder, store: Store) -> None:
    recorder.finish()
    store.close()
