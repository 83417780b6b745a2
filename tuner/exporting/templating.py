"""Fills in the files under templates/. A user's text must pass the filter `literal`."""

from search_spaces.templating import Templates

# Octal, because a hexadecimal escape would swallow the digit after it.
_ESCAPES = [f"\\{byte:o}" for byte in range(256)]


def _string_rows(data: bytes, row_bytes: int) -> str:
    """Rows for an array of arrays of bytes. Compilers read strings far faster than numbers."""
    rows = (data[start : start + row_bytes] for start in range(0, len(data), row_bytes))
    return ",\n".join(f'"{"".join(map(_ESCAPES.__getitem__, row))}"' for row in rows)


def _extent(value: int) -> str:
    """A count of elements or bytes as a C expression."""
    return str(int(value))


render = Templates("tuner.exporting", literal=repr, extent=_extent, string_rows=_string_rows).render
