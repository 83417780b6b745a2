"""Which trial is the best of its scope, and which is the baseline that speed-ups refer to.

The table `standings` holds both, in one row for each scope.
"""

from collections.abc import Collection

from sqlalchemy import ColumnElement, Connection, and_, func, select, update

from db.schema import comparisons, standings, timings, trials

BASELINE_SPACE = "baseline"
# Only trials that are ok have a cost.
CAN_WIN = and_(trials.c.checked, trials.c.cost.is_not(None))


def set_best(connection: Connection, scope_id: int, trial_id: int | None) -> None:
    connection.execute(
        update(standings).where(standings.c.scope_id == scope_id).values(best_id=trial_id)
    )


def refresh(connection: Connection, scope_id: int) -> None:
    """Take account of new or failed trials. Only a comparison replaces a compared winner."""
    best_id = connection.scalar(
        select(trials.c.id)
        .join_from(standings, trials, trials.c.id == standings.c.best_id)
        .where(standings.c.scope_id == scope_id, CAN_WIN, trials.c.comparison_id.is_not(None))
    ) or next_best(connection, scope_id)
    baselines = select(trials.c.id, trials.c.created_at).where(
        trials.c.scope_id == scope_id, trials.c.space == BASELINE_SPACE, trials.c.status == "ok"
    )
    # Ordered here: given ORDER BY, a planner may prefer an index that walks the whole scope.
    newest = max(connection.execute(baselines), key=lambda row: row.created_at, default=None)
    connection.execute(
        update(standings)
        .where(standings.c.scope_id == scope_id)
        .values(best_id=best_id, baseline_id=newest.id if newest else None)
    )


def reconcile(connection: Connection, scope_id: int, their_best_id: int | None) -> None:
    """After a merge, choose between our winner and the other database's.

    The later comparison cannot simply count, as it may not have included the other side's winner.
    So a winner that has not been beaten since is preferred, then one that has been compared at
    all, and between equals the faster.
    """
    ours = connection.scalar(select(standings.c.best_id).where(standings.c.scope_id == scope_id))
    best_id = connection.scalar(
        select(trials.c.id)
        .outerjoin(comparisons, comparisons.c.id == trials.c.comparison_id)
        .where(trials.c.id.in_([ours, their_best_id]), CAN_WIN)
        .order_by(
            func.coalesce(comparisons.c.winner_id == trials.c.id, False).desc(),
            comparisons.c.id.is_(None),
            trials.c.cost,
            trials.c.uid,
        )
        .limit(1)
    )
    set_best(connection, scope_id, best_id)
    refresh(connection, scope_id)


def next_best(
    connection: Connection, scope_id: int, exclude_variants: Collection[str] = ()
) -> int | None:
    """The trial that is best when the scope's own cannot be used."""
    eligible = and_(CAN_WIN, trials.c.variant.not_in(exclude_variants))
    return _runner_up(connection, scope_id, eligible) or _fastest(connection, scope_id, eligible)


def _runner_up(connection: Connection, scope_id: int, eligible: ColumnElement[bool]) -> int | None:
    """The best trial of the latest comparison that still has one that can win."""
    return connection.scalar(
        select(trials.c.id)
        .select_from(comparisons)
        .join(timings, timings.c.comparison_id == comparisons.c.id)
        .join(trials, trials.c.id == timings.c.trial_id)
        .where(comparisons.c.scope_id == scope_id, eligible)
        .order_by(
            comparisons.c.created_at.desc(),
            (comparisons.c.winner_id == trials.c.id).desc(),
            trials.c.cost,
        )
        .limit(1)
    )


def _fastest(connection: Connection, scope_id: int, eligible: ColumnElement[bool]) -> int | None:
    return connection.scalar(
        select(trials.c.id)
        .where(trials.c.scope_id == scope_id, eligible)
        .order_by(trials.c.cost, trials.c.id)
        .limit(1)
    )
