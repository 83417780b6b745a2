"""Fills in the files under templates/. A user's text must pass the filter `literal`."""

from search_spaces.sizes import is_ranged
from search_spaces.templating import Templates
from tuner.exporting.c_arrays import size_formula

# Octal, because a hexadecimal escape would swallow the digit after it.
_ESCAPES = [f"\\{byte:o}" for byte in range(256)]


def _string_rows(data: bytes, row_bytes: int) -> str:
    """Rows for an array of arrays of bytes. Compilers read strings far faster than numbers."""
    rows = (data[start : start + row_bytes] for start in range(0, len(data), row_bytes))
    return ",\n".join(f'"{"".join(map(_ESCAPES.__getitem__, row))}"' for row in rows)


def _extent(value: int) -> str:
    """A count of elements or bytes as a C expression, in which each size has its name in C."""
    if not is_ranged(value):
        return str(int(value))
    # The sizes may be a macro's arguments. No dividend is negative, so C's division will do.
    return f"({size_formula(value, '(int64_t)({})').replace('//', '/')})"


render = Templates(
    "tuner.exporting", literal=repr, extent=_extent, formula=size_formula, string_rows=_string_rows
).render
