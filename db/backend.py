"""Transactions that wait out passing faults, on either engine."""

import _thread
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from sqlalchemy import Connection, Engine, Table
from sqlalchemy.exc import DBAPIError, StatementError

from db.columns import storable
from db.errors import DatabaseError
from db.location import hide_passwords

T = TypeVar("T")
log = logging.getLogger("db")

SILENT_SECONDS = 10.0
PATIENCE_SECONDS = 120.0
_LONGEST_PAUSE_SECONDS = 2.0


@dataclass(frozen=True)
class Answer:
    """The result of a user's query. `rows` is read as it is consumed."""

    columns: tuple[str, ...]
    rows: Iterator[Sequence[Any]]


class Backend(ABC):
    """A database engine, with transactions that are repeated after a transient fault.

    All that differs between SQLite and PostgreSQL is in the two subclasses.
    """

    def __init__(self, engine: Engine, shown: str) -> None:
        self.engine = engine
        self.shown = shown

    def close(self) -> None:
        self.engine.dispose()

    @contextmanager
    def upgrading(self) -> Iterator[None]:
        """Surrounds the migration of an older schema."""
        yield

    def read(self, work: Callable[[Connection], T]) -> T:
        return self.patiently(lambda: self._transact(work, write=False))

    def write(self, work: Callable[[Connection], T], *, slow: bool = False) -> T:
        """Run and commit `work`. It must be repeatable: a commit's reply can get lost.

        `slow` work, such as a migration, may take as long as it needs once it has its locks.
        """
        self.require_writable()
        return self.patiently(lambda: self._transact(work, write=True), slow=slow)

    @contextmanager
    def snapshot(self) -> Iterator[Connection]:
        """One consistent view for a long read, which cannot be repeated half-way."""
        with self.explaining(), self.engine.connect() as connection:
            self.begin(connection, write=False)
            yield connection

    def query(self, sql: str) -> AbstractContextManager[Answer]:
        """Run one statement of a user's. It cannot write."""
        if storable(sql) != sql:
            raise refused_query("it is not UTF-8 text")
        return self._query(sql)

    def patiently(self, attempt: Callable[[], T], *, slow: bool = False) -> T:
        deadline = None
        pause = 0.05
        with self.explaining():
            while True:
                try:
                    return self._on_own_thread(attempt, slow=slow)
                except DBAPIError as error:
                    awaited = self.awaited(error)
                    if awaited is None:
                        raise
                    if deadline is None:
                        deadline = time.monotonic() + PATIENCE_SECONDS
                        log.warning("waiting up to %.0f s for %s", PATIENCE_SECONDS, awaited)
                    elif time.monotonic() > deadline:
                        raise _gave_up(f"{awaited} ({first_line(error.orig)})") from None
                time.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turn the driver's errors into one line. The cause is dropped: it can hold a password."""
        try:
            yield
        except DBAPIError as error:
            raise DatabaseError(self.explain(error)) from None
        except (OverflowError, StatementError) as error:
            if not isinstance(getattr(error, "orig", error), OverflowError):
                raise
            raise DatabaseError(
                f"a number is too large for {self.shown}; keep to 63 bits"
            ) from None

    def _on_own_thread(self, attempt: Callable[[], T], *, slow: bool) -> T:
        """Ctrl-C then interrupts only the waiting, and a silent server can be given up on.

        A transaction that KeyboardInterrupt tears keeps SQLite's write lock for as long as the
        traceback lives, so the run could not even record that it was interrupted.
        """
        outcomes: SimpleQueue[tuple[T] | BaseException] = SimpleQueue()

        def run() -> None:
            try:
                outcomes.put((attempt(),))
            except BaseException as error:
                outcomes.put(error)

        # Ctrl-C inside threading.Thread.start can come out as a RuntimeError.
        _thread.start_new_thread(run, ())
        try:
            outcome = outcomes.get(timeout=None if slow else SILENT_SECONDS)
        except Empty:
            log.warning("waiting up to %.0f s for %s to answer", PATIENCE_SECONDS, self.shown)
            try:
                outcome = outcomes.get(timeout=PATIENCE_SECONDS)
            except Empty:
                raise _gave_up(f"{self.shown} to answer") from None
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome[0]

    def _transact(self, work: Callable[[Connection], T], *, write: bool) -> T:
        with self.engine.connect() as connection:
            self.begin(connection, write=write)
            result = work(connection)
            connection.commit()
            return result

    @abstractmethod
    def begin(self, connection: Connection, *, write: bool) -> None:
        """Start a transaction. One that only reads sees a single state of the database."""

    @abstractmethod
    def require_writable(self) -> None:
        """Raise DatabaseError if it is known beforehand that a write would be refused."""

    @abstractmethod
    def prepare_for_writing(self) -> None:
        """Apply lasting settings. Called only on a database that is ours or empty."""

    @abstractmethod
    def lock_schema(self, connection: Connection) -> None:
        """Keep other processes from migrating until this transaction ends."""

    @abstractmethod
    def awaited(self, error: DBAPIError) -> str | None:
        """What to wait for if the fault may pass, otherwise None."""

    @abstractmethod
    def explain(self, error: DBAPIError) -> str:
        """One line: the cause, then the fix."""

    @abstractmethod
    def _query(self, sql: str) -> AbstractContextManager[Answer]:
        """Leave it to the engine to refuse writes: no reading of the text could be trusted."""


def upsert(connection: Connection, table: Table) -> Any:
    """An INSERT with the ON CONFLICT methods, which both dialects spell alike."""
    if connection.dialect.name == "sqlite":
        from sqlalchemy.dialects import sqlite

        return sqlite.insert(table)
    from sqlalchemy.dialects import postgresql

    return postgresql.insert(table)


def first_line(error: BaseException | None) -> str:
    return hide_passwords(" ".join(str(error).strip().partition("\n")[0].split()))


def _gave_up(awaited: str) -> DatabaseError:
    return DatabaseError(
        f"gave up after waiting {PATIENCE_SECONDS:.0f} s for {awaited}; what was stored is safe, "
        "so run the same command again later"
    )


def refused_query(reason: str) -> DatabaseError:
    return DatabaseError(
        f"the query was refused ({reason}); give one read-only SELECT, for example on "
        "best_schedules, trial_log or workload_tasks"
    )
