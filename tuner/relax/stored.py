"""The stored winners of one target and device, as one run of a pass asks for them."""

import contextlib
import os
from collections.abc import Iterator

from db import Store, open_store
from db.location import File, parse_location
from db.records import Scope, StoredTrial
from search_spaces.errors import ReplayError
from search_spaces.program import Program
from search_spaces.target import Target
from search_spaces.task import Task
from tuner.graph.description import describe
from tuner.graph.identity import workload_id
from tuner.schedules.lookups import Lookup, Report, why_missing
from tuner.schedules.results import candidate_of


class StoredSchedules:
    """The stored winners of one target and device. Without a `store`, nothing is tuned."""

    def __init__(self, store: Store | None, target: Target, device: str) -> None:
        self.target = target
        self._store, self._device = store, device
        self._programs: dict[int, Program] = {}
        self._lookups: dict[tuple[str, str | None], Lookup] = {}

    @property
    def report(self) -> Report:
        return Report(tuple(self._lookups.values()))

    def is_tuned(self, task: Task) -> bool:
        return self._winner(task) is not None

    def program(self, name: str, task: Task, instead: str | None = None) -> Program | None:
        """The checked winner's. The report gets the hit, or the miss and what is done `instead`."""
        trial: StoredTrial | None = self._winner(task)
        reason = ""
        if trial is None:
            reason = why_missing(self._store, self._scope(task))
        elif trial.id not in self._programs:
            try:
                self._programs[trial.id] = candidate_of(trial).program(task, self.target)
            except ReplayError as error:
                reason = f"trial {trial.id}: {error}"
                trial = None
        if trial is None:
            self.miss(name, f"{instead}, because {reason}" if instead else reason, task)
            return None
        record = describe(task)
        self._lookups[name, record.workload_id] = Lookup(name, record.label, trial)
        return self._programs[trial.id]

    def miss(self, name: str, reason: str, task: Task | None = None) -> None:
        record = None if task is None else describe(task)
        key, label = (record.workload_id, record.label) if record else (None, None)
        self._lookups[name, key] = Lookup(name, label, miss=reason)

    def _winner(self, task: Task) -> StoredTrial | None:
        return self._store.best(self._scope(task)) if self._store else None

    def _scope(self, task: Task) -> Scope:
        return Scope(workload_id(task), self.target.key, self._device, self.target.threads)


@contextlib.contextmanager
def opened(db: str | os.PathLike[str] | None) -> Iterator[Store | None]:
    """None if the default database has yet to be made. One that was named must be there."""
    if db is None and isinstance(place := parse_location(None), File) and not place.path.exists():
        yield None
        return
    with open_store(None if db is None else os.fspath(db), create=False) as store:
        yield store
