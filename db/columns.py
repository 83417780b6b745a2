"""Column types that behave alike on both engines."""

import json
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import BigInteger, DateTime, Dialect, Integer, Text, TypeDecorator

from db.errors import DatabaseError

# SQLite numbers rows by itself only if the key is spelled INTEGER, which has 64 bits there.
Id = BigInteger().with_variant(Integer(), "sqlite")


class AnyText(TypeDecorator[str]):
    """A text column that takes any str.

    A crash's output or a file's name may hold NUL or a lone surrogate.
    """

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: Dialect) -> str | None:
        return None if value is None else storable(value)


class Json(TypeDecorator[Any]):
    """A JSON column, kept as text so that its keys read back in order on both engines."""

    impl = Text
    cache_ok = True

    def process_bind_param(self, value: Any, dialect: Dialect) -> str:
        return json.dumps(value)

    def process_result_value(self, value: str | None, dialect: Dialect) -> Any:
        try:
            return None if value is None else json.loads(value)
        except ValueError:
            raise DatabaseError(
                f"the database is damaged: {value!r:.40} is not JSON; restore a copy"
            ) from None


class UtcTime(TypeDecorator[datetime]):
    """A column of times that read back in UTC on both engines."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        if value is None:
            return None
        return value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC)


def storable(text: str) -> str:
    return text.replace("\0", "\\x00").encode(errors="backslashreplace").decode()
