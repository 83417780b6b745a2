"""A database on a PostgreSQL server."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sqlalchemy import Connection, create_engine, func, select
from sqlalchemy.exc import ArgumentError, DBAPIError, OperationalError

from db.backend import Answer, Backend, first_line, refused_query
from db.errors import DatabaseError
from db.location import ServerLocation

# A server that vanishes without closing the connection is noticed within about 30 s.
_NETWORK_DEADLINES = {
    "connect_timeout": "5",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "4",
    "tcp_user_timeout": "30000",
}
# The second setting frees the locks of a client that was suspended in mid-transaction.
_WRITE_DEADLINES = (
    "SET LOCAL lock_timeout = '2s'; SET LOCAL idle_in_transaction_session_timeout = '60s'"
)
_SCHEMA_LOCK = int.from_bytes(b"tuner")
_CONTENTION = ("40001", "40P01", "55P03")
_DISK_FULL = "53100"
_NOT_ALLOWED = ("25006", "42501")


class Postgres(Backend):
    """The backend for a database on a PostgreSQL server."""

    def __init__(self, server: ServerLocation) -> None:
        url = server.url.set(query={**_NETWORK_DEADLINES, **server.url.query})
        try:
            engine = create_engine(url, connect_args={"client_encoding": "utf8"})
        except ImportError:
            raise DatabaseError(
                "PostgreSQL needs the psycopg driver; in the clone, run: pip install '.[postgres]'"
            ) from None
        except ArgumentError:
            raise DatabaseError(
                f"{server.shown} has a malformed host or port; correct it"
            ) from None
        super().__init__(engine, server.shown)
        # Not patiently: a server that has never answered is more likely mistyped than restarting.
        with self.explaining():
            engine.connect().close()

    def begin(self, connection: Connection, *, write: bool) -> None:
        connection.exec_driver_sql(
            _WRITE_DEADLINES
            if write
            else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"
        )

    def require_writable(self) -> None:
        """Only the server knows, and it says so at the first write."""

    def prepare_for_writing(self) -> None:
        """The server's settings are its administrator's."""

    def lock_schema(self, connection: Connection) -> None:
        connection.execute(select(func.pg_advisory_xact_lock(_SCHEMA_LOCK)))

    def awaited(self, error: DBAPIError) -> str | None:
        if _state(error) in _CONTENTION:
            return f"another process to release its lock in {self.shown}"
        if _is_disconnected(error):
            return f"{self.shown} to accept connections again"
        return None

    def explain(self, error: DBAPIError) -> str:
        reason = first_line(error.orig)
        if _state(error) == _DISK_FULL:
            return (
                f"the disk of {self.shown} is full; what was stored is safe, so free some space "
                "and run the same command again"
            )
        if _state(error) in _NOT_ALLOWED:
            return f"{self.shown} denied access ({reason}); use a role that has it"
        if _is_disconnected(error):
            return (
                f"cannot connect to {self.shown} ({reason}); check that the server is running, "
                "and the address, database name, user and password"
            )
        return f"cannot use {self.shown} ({reason}); check the URL and the server's log"

    @contextmanager
    def _query(self, sql: str) -> Iterator[Answer]:
        import psycopg

        with self.snapshot() as connection:
            driver: Any = connection.connection.driver_connection
            try:
                # The server accepts only a single SELECT as a named cursor, so the query cannot
                # end the read-only transaction that it runs in, which is never committed.
                with driver.cursor("user_query") as cursor:
                    cursor.itersize = 1000
                    cursor.execute(sql)
                    yield Answer(tuple(c.name for c in cursor.description or ()), iter(cursor))
            except psycopg.Error as error:
                if driver.broken:
                    connection.invalidate()
                    raise OperationalError(None, None, error) from None
                raise refused_query(first_line(error)) from None


def _state(error: DBAPIError) -> str:
    return getattr(error.orig, "sqlstate", None) or ""


def _is_disconnected(error: DBAPIError) -> bool:
    """A failure to connect has no SQLSTATE; 08 is a broken connection, and 57P a shutdown."""
    return error.connection_invalidated or (
        isinstance(error, OperationalError)
        and (not _state(error) or _state(error).startswith(("08", "57P")))
    )
