"""Fills in the files under templates/."""

from typing import Any

import jinja2

_ROW_BYTES = 32
# Octal, because a hexadecimal escape would swallow the digit after it.
_ESCAPES = [f"\\{byte:o}" for byte in range(256)]


def _string_rows(data: bytes) -> str:
    """Rows for an array of arrays of bytes. Compilers read strings far faster than numbers."""
    rows = (data[start : start + _ROW_BYTES] for start in range(0, len(data), _ROW_BYTES))
    return ",\n".join(f'"{"".join(map(_ESCAPES.__getitem__, row))}"' for row in rows)


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("tuner.measure.accelerator"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters["string_rows"] = _string_rows
_ENVIRONMENT.globals["ROW_BYTES"] = _ROW_BYTES


def render(template: str, /, **values: Any) -> str:
    """Nothing is escaped: pass no text of the user's but checked identifiers."""
    return _ENVIRONMENT.get_template(f"{template}.jinja").render(values)
