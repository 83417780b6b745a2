import sqlite3
from contextlib import closing

import pytest

from . import cases


@pytest.fixture
def released_db(tmp_path):
    """A fresh copy of the database that the release wrote."""
    path = tmp_path / "released.db"
    with closing(sqlite3.connect(path)) as connection:
        dump = (cases.DATA / "database.sql").read_text()
        connection.executescript(f"{dump} PRAGMA journal_mode=WAL")
    return path
