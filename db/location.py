"""Where a database is: a SQLite file or a PostgreSQL server."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from db.errors import DatabaseError

DEFAULT_FILE = "tuner.db"
_FORMS = "give a file name or postgresql://USER:PASSWORD@HOST:PORT/NAME"
_LOOKS_LIKE_SERVER = re.compile(r"://|^\s*postgres(ql)?(\+\w+)?:|password\s*=|:.*@", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^\s:/@]*:)\S*@")
_KEYWORD_PASSWORD = re.compile(r"(password=)[^\s&]+", re.IGNORECASE)


@dataclass(frozen=True)
class File:
    """The location of a SQLite database. `shown` is its name in messages."""

    path: Path
    shown: str


@dataclass(frozen=True)
class ServerLocation:
    """The location of a PostgreSQL database. `shown` is its URL without the password."""

    url: URL = field(repr=False)
    shown: str


def parse_location(location: str | Path | None) -> File | ServerLocation:
    """The file or server that the text names.

    No message quotes a URL, since any part of a malformed one may be the password.
    """
    text = (os.environ.get("TUNER_DB") or DEFAULT_FILE) if location is None else str(location)
    if not _LOOKS_LIKE_SERVER.search(text) or text.startswith(("/", "./", "../")):
        return _file(text)
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        raise DatabaseError(f"the database URL is malformed; {_FORMS}") from None
    engine = url.get_backend_name().lower()
    if engine == "sqlite":
        return _file(url.database or "")
    if engine not in ("postgres", "postgresql"):
        raise DatabaseError(f"{engine} databases are not supported; {_FORMS}")
    if "@" in f"{url.host}{url.database}{[*url.query]}" or text.count("@") > 1:
        raise DatabaseError("the database URL has a stray @; write %40 for an @ in a password")
    public = url.difference_update_query([key for key in url.query if "password" in key.lower()])
    return ServerLocation(
        url.set(drivername="postgresql+psycopg"),
        public.set(drivername="postgresql").render_as_string(hide_password=True),
    )


def hide_passwords(text: str) -> str:
    """Blank the password of every URL or connection string that `text` quotes."""
    return _KEYWORD_PASSWORD.sub(r"\1***", _URL_PASSWORD.sub(r"\1***@", text))


def _file(name: str) -> File:
    if not name.strip() or name == ":memory:" or "\0" in name:
        raise DatabaseError(f"{name!r} is not a place where results can be kept; {_FORMS}")
    # Path.expanduser raises on a name such as "~old.db".
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
    return File(path, name if name.isprintable() else repr(name))
