"""Print rows as a table, JSON or CSV, in bounded memory.

Stored text comes from compilers, models and other people's databases. None of it reaches a
terminal as a control sequence or markup, or a spreadsheet as a formula.
"""

import csv
import json
import math
import shutil
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from itertools import groupby, islice
from typing import Any, TextIO

from rich.cells import cell_len, set_cell_size

_GAP = "  "
_ROWS_THAT_SET_WIDTHS = 1000
_NOTE_LINES = 3


@dataclass(frozen=True)
class Column:
    """One column of a table.

    Where space is short, it is cut down to `least` cells; at 0 it may be left out.
    """

    title: str
    text: Callable[[Any], str]
    numeric: bool = False
    least: int | None = None


@dataclass(frozen=True)
class TableLayout:
    """The columns of a table, and the lines around its rows.

    `heading` is printed above each run of rows that share it, and `note` below a row. A column
    with nothing in it is left out, unless `blank_columns` is set.
    """

    columns: Sequence[Column]
    heading: Callable[[Any], str] = lambda _: ""
    note: Callable[[Any], str] = lambda _: ""
    blank_columns: bool = False


def printable(text: str) -> str:
    """The text with each control or invisible character spelled out as an escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def as_text(value: Any) -> str:
    value = _plain(value)
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, default=_plain)


def write_table(out: TextIO, layout: TableLayout, rows: Iterable[Any]) -> int:
    """Return the number of rows. They are cut to fit a terminal, but never a file or a pipe."""
    room = shutil.get_terminal_size().columns if out.isatty() else None
    count = 0
    for heading, stretch in groupby(rows, layout.heading):
        out.write("\n" if count else "")
        out.write(f"{printable(heading)}\n" if heading else "")
        count += _write_stretch(out, layout, stretch, room)
    return count


def _write_stretch(out: TextIO, layout: TableLayout, rows: Iterator[Any], room: int | None) -> int:
    """The titles are repeated if later rows need other widths."""
    columns = layout.columns
    titles = [printable(column.title) for column in columns]
    widths = [cell_len(title) * layout.blank_columns for title in titles]
    count, fitted = 0, None
    while page := list(islice(rows, _ROWS_THAT_SET_WIDTHS)):
        cells = [[printable(column.text(row)) for column in columns] for row in page]
        for at, texts in enumerate(zip(*cells, strict=True)):
            if any(texts):
                widths[at] = max(widths[at], *map(cell_len, (titles[at], *texts)))
        if fitted != (refitted := _fit(columns, widths, room)):
            fitted = refitted
            header = _line(columns, fitted, titles)
            out.write(f"\x1b[1m{header}\x1b[0m\n" if room else f"{header}\n")
        for row, texts_of_row in zip(page, cells, strict=True):
            out.write(_line(columns, refitted, texts_of_row) + "\n")
            out.writelines(line + "\n" for line in _note(layout.note(row), room))
        count += len(page)
    return count


def write_json(out: TextIO, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> int:
    names, count = _distinct(columns), 0
    for count, row in enumerate(rows, 1):
        record = dict(zip(names, map(_plain, row), strict=True))
        out.write(f"{'[' if count == 1 else ','}\n  {json.dumps(record, default=_plain)}")
    out.write("\n]\n" if count else "[]\n")
    return count


def write_csv(out: TextIO, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> int:
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    count = 0
    for row in rows:
        writer.writerow(map(_csv_cell, row))
        count += 1
    return count


def _csv_cell(value: Any) -> str:
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return str(value)
    text = as_text(value)
    # The full-width forms start a formula in East Asian locales.
    is_formula = text.lstrip().startswith(tuple("=+-@\uff1d\uff0b\uff0d\uff20"))
    return "'" * is_formula + "\n".join(map(printable, text.split("\n")))


def _plain(value: Any) -> Any:
    """The nearest value that JSON has."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Decimal):
        return int(value) if value.as_tuple().exponent == 0 else _plain(float(value))
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, bytes):
        return value.hex()
    return value if isinstance(value, dict | list | tuple) else str(value)


def _distinct(names: Sequence[str]) -> list[str]:
    """A join may give two columns one name, and an object would keep only the second."""
    result: list[str] = []
    for name in names:
        while name in result:
            name += "_"
        result.append(name)
    return result


def _fit(columns: Sequence[Column], widths: Sequence[int], room: int | None) -> list[int]:
    """Leave out or cut optional columns from the right, then cut those that must stay."""
    fitted = list(widths)
    if room is None:
        return fitted
    flexible = [
        (column.least, -at) for at, column in enumerate(columns) if column.least is not None
    ]
    for least, back in sorted(flexible):
        excess = sum(width + len(_GAP) for width in fitted if width) - len(_GAP) - room
        if excess <= 0:
            break
        at = -back
        fitted[at] = min(fitted[at], max(least, fitted[at] - excess))
        if not least and fitted[at] < min(widths[at], 12):
            fitted[at] = 0
    return fitted


def _line(columns: Sequence[Column], widths: Sequence[int], texts: Sequence[str]) -> str:
    cells = []
    for column, width, text in zip(columns, widths, texts, strict=True):
        if not width:
            continue
        spare = width - cell_len(text)
        if spare < 0:
            cells.append(set_cell_size(text, width - 1) + "…")
        else:
            cells.append(" " * spare + text if column.numeric else text + " " * spare)
    return _GAP.join(cells).rstrip()


def _note(text: str, room: int | None) -> list[str]:
    text, indent = printable(" ".join(text.split())), 2 * _GAP
    if not text or room is None:
        return [indent + text] if text else []
    return textwrap.wrap(
        text,
        max(room, 20),
        initial_indent=indent,
        subsequent_indent=indent,
        max_lines=_NOTE_LINES,
        placeholder=" …",
    )
