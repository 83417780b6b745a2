"""Claims on the points that are being measured, so that runs can share a task."""

import hashlib
import json
from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select

from db import runs
from db.records import Params, Scope
from db.schema import claims, scopes, trials
from db.schema import runs as run_table
from db.sources import is_scope, lock_scope


@dataclass(frozen=True)
class ClaimedPoint:
    """A point in one version of a search space, as claims and trials identify it."""

    space: str
    space_version: str
    params: Params

    @property
    def digest(self) -> str:
        """The point's stored identity. Changing it needs a migration."""
        text = json.dumps([self.space, self.space_version, dict(self.params)], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:24]


def claim(connection: Connection, uid: str, run_id: int, scope: Scope, point: ClaimedPoint) -> bool:
    scope_id, digest = lock_scope(connection, scope), point.digest
    runs.renew(connection, run_id)
    stored = select(trials.c.id).where(trials.c.scope_id == scope_id, trials.c.point == digest)
    if connection.execute(stored.limit(1)).first():
        return False
    holder = connection.execute(
        select(claims.c.uid, *runs.LIVENESS)
        .join_from(claims, run_table)
        .where(claims.c.scope_id == scope_id, claims.c.point == digest)
    ).first()
    if holder is not None:
        if runs.is_alive(holder, runs.clock(connection)):
            return bool(holder.uid == uid)
        release(connection, scope_id, digest)
    connection.execute(
        insert(claims),
        {
            "scope_id": scope_id,
            "point": digest,
            "space": point.space,
            "space_version": point.space_version,
            "run_id": run_id,
            "uid": uid,
        },
    )
    return True


def release(connection: Connection, scope_id: int, digest: str) -> None:
    connection.execute(
        delete(claims).where(claims.c.scope_id == scope_id, claims.c.point == digest)
    )


def count_live(
    connection: Connection, scope: Scope, space: str, space_version: str, except_run: int | None
) -> int:
    holders = connection.execute(
        select(*runs.LIVENESS)
        .select_from(claims.join(run_table).join(scopes))
        .where(is_scope(scope), claims.c.run_id != except_run)
        .where(claims.c.space == space, claims.c.space_version == space_version)
    ).all()
    now = runs.clock(connection)
    return sum(runs.is_alive(holder, now) for holder in holders)
