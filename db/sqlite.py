"""A database in one file."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from sqlalchemy import Connection, NullPool, QueuePool, create_engine
from sqlalchemy.exc import DBAPIError

from db.backend import Answer, Backend, first_line, refused_query
from db.errors import DatabaseError
from db.location import File

# Short, because SQLite's own wait is silent and deaf to Ctrl-C. Backend.patiently does the rest.
BUSY_SECONDS = 2.0
_READING_ACTIONS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}


class SQLite(Backend):
    """The backend for a database in one SQLite file."""

    def __init__(self, file: File, *, create: bool) -> None:
        try:
            _check_path(file, create=create)
            self._path = file.path.resolve()
            self._writable = _is_writable(self._path)
        except OSError as error:
            raise DatabaseError(
                f"cannot open {file.shown} ({error.strerror}); choose another file with --db"
            ) from None
        self._original = self._path
        # A connection to a read-only file may take it to be unchanging, so none is used twice.
        pool = QueuePool if self._writable else NullPool
        engine = create_engine("sqlite://", creator=self._connect, poolclass=pool)
        super().__init__(engine, file.shown)
        self._temporary = ExitStack()

    def close(self) -> None:
        super().close()
        self._temporary.close()

    @contextmanager
    def upgrading(self) -> Iterator[None]:
        """A read-only file is upgraded as a temporary copy, which is then read in its place."""
        writable = self._writable
        if not writable:
            self.engine.dispose()
            self._path, self._writable = self._copy(), True
        try:
            yield
        finally:
            self.engine.dispose()
            self._writable = writable

    def _copy(self) -> Path:
        try:
            folder = self._temporary.enter_context(TemporaryDirectory(prefix="tuner-db-"))
            path = Path(folder) / "upgraded.db"
            with closing(self._connect()) as original, closing(sqlite3.connect(path)) as copy:
                original.backup(copy)
        except (OSError, sqlite3.Error) as error:
            raise DatabaseError(
                f"it is read-only, and no temporary copy could be made ({first_line(error)}); "
                "make it writable, or set TMPDIR to a folder with room for it"
            ) from None
        return path

    def _connect(self, *, read_only: bool = False) -> sqlite3.Connection:
        # Once the owner has upgraded the original, it has rows that our copy lacks.
        is_copy = self._path != self._original and not self._writable
        if is_copy and self._revision(self._original) == self._revision(self._path):
            self._path = self._original
        return self._open(self._path, read_only=read_only)

    def _revision(self, path: Path) -> object:
        with closing(self._open(path, read_only=True)) as connection:
            return connection.execute("SELECT version_num FROM alembic_version").fetchall()

    def _open(self, path: Path, *, read_only: bool) -> sqlite3.Connection:
        if not self._writable and not Path(f"{path}-wal").exists():
            # Otherwise even a reader needs to create two files beside the database, and
            # would leave them there with permissions that lock the owner out.
            mode = "ro&immutable=1"
        else:
            mode = "rwc" if self._writable and not read_only else "ro"
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode={mode}",
            uri=True,
            timeout=BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            for setting in ("trusted_schema=OFF", "foreign_keys=ON", "synchronous=NORMAL"):
                connection.execute(f"PRAGMA {setting}")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def begin(self, connection: Connection, *, write: bool) -> None:
        # A transaction that reads first cannot wait for the write lock later, so take it now.
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")

    def require_writable(self) -> None:
        if not self._writable:
            raise DatabaseError(self._read_only())

    def prepare_for_writing(self) -> None:
        def use_wal() -> None:
            with self.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA journal_mode=WAL").all()

        self.require_writable()
        self.patiently(use_wal)

    def lock_schema(self, connection: Connection) -> None:
        """A write transaction already holds the whole file."""

    def awaited(self, error: DBAPIError) -> str | None:
        if _code(error.orig) in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_PROTOCOL):
            return f"another process to finish writing {self.shown}"
        return None

    def explain(self, error: DBAPIError) -> str:
        reason = first_line(error.orig)
        match _code(error.orig):
            case sqlite3.SQLITE_NOTADB:
                return f"{self.shown} is not a tuner database; choose another file with --db"
            case sqlite3.SQLITE_CORRUPT:
                return (
                    f"{self.shown} is damaged; restore a copy, or rescue it with "
                    "sqlite3's .recover command"
                )
            case sqlite3.SQLITE_FULL | sqlite3.SQLITE_IOERR:
                return (
                    f"the disk that holds {self.shown} is full or failing ({reason}); what was "
                    "stored is safe, so free some space and run the same command again"
                )
            case sqlite3.SQLITE_READONLY:
                return self._read_only()
        return f"cannot use {self.shown} ({reason}); check the file, or choose another with --db"

    def _read_only(self) -> str:
        return (
            f"{self.shown} or its folder is read-only; make both writable, "
            "or choose another file with --db"
        )

    @contextmanager
    def _query(self, sql: str) -> Iterator[Answer]:
        try:
            with closing(self._connect(read_only=True)) as connection:
                # Read-only mode alone still lets ATTACH and VACUUM INTO create files.
                connection.set_authorizer(_allow_only_reading)
                # Returning to Python now and then is what lets Ctrl-C end an endless query.
                connection.set_progress_handler(lambda: 0, 100_000)
                cursor = connection.execute(sql)
                if cursor.description is None:
                    raise refused_query("it selects nothing")
                yield Answer(tuple(column[0] for column in cursor.description), cursor)
        except sqlite3.Error as error:
            if _code(error) == sqlite3.SQLITE_INTERRUPT:
                raise KeyboardInterrupt from None
            raise refused_query(first_line(error)) from None


def _allow_only_reading(action: int, subject: str | None, *_: str | None) -> int:
    if action in _READING_ACTIONS or (action, subject) == (sqlite3.SQLITE_PRAGMA, "table_info"):
        return sqlite3.SQLITE_OK
    # Table-valued functions such as json_each ask for this as they register, and write nothing.
    if (action, subject) == (sqlite3.SQLITE_UPDATE, "sqlite_master"):
        return sqlite3.SQLITE_IGNORE
    return sqlite3.SQLITE_DENY


def _code(error: BaseException | None) -> int:
    """The primary result code, which is the low byte of the extended one."""
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _check_path(file: File, *, create: bool) -> None:
    if file.path.is_file():
        # SQLite takes a file of one byte for an empty database, and would overwrite it.
        if file.path.stat().st_size == 1:
            raise DatabaseError(
                f"{file.shown} is not a tuner database; choose another file with --db"
            )
    elif file.path.exists():
        raise DatabaseError(f"{file.shown} is not a file; name a file, such as tuner.db")
    elif not create:
        raise DatabaseError(
            f"there is no database at {file.shown}; check the name, or run `tuner tune` first"
        )
    elif not file.path.parent.is_dir():
        raise DatabaseError(
            f"the folder of {file.shown} does not exist; create it, or choose another with --db"
        )


def _is_writable(path: Path) -> bool:
    # The mode bits are honoured for root too: whoever cleared them meant it.
    return all(
        os.access(part, os.W_OK) and part.stat().st_mode & 0o222
        for part in (path, path.parent)
        if part.exists()
    )
