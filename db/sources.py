"""Sources, their tasks, and the scopes in which tasks were measured."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from sqlalchemy import ColumnElement, Connection, Row, and_, delete, insert, select

from db.backend import upsert
from db.location import hide_passwords
from db.records import Scope, SourceRecord, WorkloadRecord
from db.schema import scopes, source_tasks, sources, standings, workloads


def add_source(connection: Connection, source: SourceRecord) -> None:
    """Store a source. Its tasks replace the stored ones, as releases may cut a model otherwise."""
    name = hide_passwords(source.name)
    # This also locks the source's row against a process that is adding the same one.
    connection.execute(
        upsert(connection, sources)
        .values(key=source.key, name=name)
        .on_conflict_do_update(index_elements=["key"], set_={"name": name})
    )
    connection.execute(delete(source_tasks).where(source_tasks.c.source_key == source.key))
    if not source.tasks:
        return
    occurrences: Counter[str] = Counter()
    for task, count in source.tasks:
        occurrences[task.workload_id] += count
    # In one order, so that two models that share tasks cannot deadlock.
    tasks = sorted((task for task, _ in source.tasks), key=lambda task: task.workload_id)
    connection.execute(
        upsert(connection, workloads).on_conflict_do_nothing(),
        [{"id": task.workload_id, **asdict(task)} for task in tasks],
    )
    connection.execute(
        insert(source_tasks),
        [
            {"source_key": source.key, "workload_id": key, "position": at, "occurrences": count}
            for at, (key, count) in enumerate(occurrences.items())
        ],
    )


def is_scope(scope: Scope) -> ColumnElement[bool]:
    return and_(*(scopes.c[name] == value for name, value in asdict(scope).items()))


def lock_scope(connection: Connection, scope: Scope) -> int:
    """The scope's id, created if need be, and locked until the transaction ends.

    Every write to a scope starts here. So a point is claimed once, and trials become visible in
    the order of their ids, which readers that ask only for newer ones rely on.
    """
    locked = select(scopes.c.id).where(is_scope(scope)).with_for_update()
    scope_id: int | None = connection.scalar(locked)
    if scope_id is None:
        connection.execute(upsert(connection, scopes).on_conflict_do_nothing(), asdict(scope))
        scope_id = int(connection.execute(locked).scalar_one())
        connection.execute(
            upsert(connection, standings).on_conflict_do_nothing(), {"scope_id": scope_id}
        )
    return scope_id


def scope_of(row: Row[*tuple[Any, ...]]) -> Scope:
    return Scope(row.workload_id, row.target, row.device, row.threads)


def workload_of(row: Row[*tuple[Any, ...]]) -> WorkloadRecord:
    return WorkloadRecord(row.id, row.label, row.flops, row.family, tuple(row.extents))
