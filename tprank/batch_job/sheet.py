"""Writes an .xlsx workbook of one sheet, in flat memory. A value that a sheet would alter is written as text."""

import math
import re
import shutil
from collections.abc import Iterable, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any, BinaryIO

from xlsxwriter import Workbook
from xlsxwriter.exceptions import FileCreateError

from tprank.batch_job.column_types import valid_text
from tprank.batch_job.readers.cells import cell_text
from tprank.protocol.faults import quote

ROWS, COLUMNS, CELL_CHARACTERS = 2**20 - 1, 2**14, 2**15 - 1  # the rows are those below the header

_DIGITS = 15  # that a spreadsheet keeps of a number once it is edited
_MAGNITUDES = (1e-307, 1e308)
_FIRST_DAY = date(1900, 3, 1)  # spreadsheets disagree about earlier days, since Excel has a 29 February 1900
_WIDTHS = (10, 60)
_FORMATS = {date: "yyyy-mm-dd", datetime: "yyyy-mm-dd hh:mm:ss", time: "hh:mm:ss", timedelta: "[h]:mm:ss"}
_MISREAD = re.compile(r"_x[0-9a-fA-F]{4}(_x[0-9a-fA-F]{4}_|[\x00-\x08\x0b-\x1f\ufffe\uffff])")
"""The format spells a control character as `_x0001_`. XlsxWriter protects text that looks so, unless two overlap."""


class Misfit(Exception):
    """A sheet can't hold something."""


class _Unrounded(float):
    """XlsxWriter formats a number with 16 digits, and a double may need 17."""

    def __format__(self, _: str) -> str:
        return repr(self)


def check_size(rows: int, columns: int) -> None:
    if rows > ROWS:
        raise Misfit(f"the table has more than the {ROWS:,} rows that a sheet holds")
    if columns > COLUMNS:
        raise Misfit(f"the table has {columns:,} columns, and a sheet holds {COLUMNS:,}")


def checked_row(names: Sequence[str], cells: Sequence[Any], place: str) -> list[Any]:
    """A row's cells in the types that a sheet has. Raises Misfit if a text is too long, or would be altered."""
    values = list(map(_value, cells))
    for name, value in zip(names, values, strict=True):
        if type(value) is not str:
            continue
        if found := _MISREAD.search(value):
            raise Misfit(f"{quote(name)} has {quote(found[0])} in {place}, which a sheet would take for an escape")
        if 2 * len(value) > CELL_CHARACTERS:
            length = len(value.encode("utf-16-le")) // 2  # Excel counts an emoji twice
            if length > CELL_CHARACTERS:
                raise Misfit(
                    f"{quote(name)} has {length:,} characters in {place}, and a sheet's cell holds {CELL_CHARACTERS:,}"
                )
    return values


def _value(cell: Any) -> Any:
    """A cell as None, a truth value, a float, a time, or else text."""
    match cell:
        case None | bool():
            return cell
        case int() if abs(cell) < 10**_DIGITS:
            return float(cell)
        case float() if math.isnan(cell):
            return None
        case float() if not cell or _MAGNITUDES[0] <= abs(cell) < _MAGNITUDES[1]:
            return cell
        case Decimal() if abs(cell) < 10**_DIGITS and Decimal(f"{float(cell):.{_DIGITS}g}") == cell:
            return float(cell)
        case datetime():
            return cell if cell.tzinfo is None and cell.date() >= _FIRST_DAY else str(cell)
        case date() if cell >= _FIRST_DAY:
            return cell
        case time() if cell.tzinfo is None:
            return cell
        case timedelta() if cell >= timedelta():
            return cell
    return valid_text(cell_text(cell)) or None


def write(file: BinaryIO, path: Path, names: list[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write a header and rows to `file`, which is to become `path`. Raises Misfit or OSError."""
    parts = path.with_name(f".{path.name}.tprank-parts")  # not under /tmp, which may be small, or in memory
    shutil.rmtree(parts, ignore_errors=True)  # a killed run's
    parts.mkdir(0o700)
    try:
        book = Workbook(file, {"constant_memory": True, "tmpdir": parts, "use_zip64": True})
        sheet = _Sheet(book, names)
        for cells in rows:
            sheet.append(cells)
        sheet.finish()
        book.close()
    except FileCreateError as error:
        raise error.args[0] from None
    finally:
        shutil.rmtree(parts, ignore_errors=True)


class _Sheet:
    """A sheet whose header stays in view and has filters, and whose columns are as wide as their cells."""

    def __init__(self, book: Workbook, names: list[str]) -> None:
        check_size(0, len(names))
        self._sheet, self._names, self._rows = book.add_worksheet("Results"), names, 0
        styles = {kind: {"num_format": text} for kind, text in _FORMATS.items()}
        styles |= {bool: {}, float: {}, str: {"num_format": "@", "text_wrap": "1"}}  # "@" keeps edited text as text
        self._formats = {kind: book.add_format(style | {"valign": "top"}) for kind, style in styles.items()}
        self._widths = [max(_WIDTHS[0], len(name) + 3) for name in names]
        bold = book.add_format({"num_format": "@", "bold": True})
        for column, name in enumerate(checked_row(names, names, "the header")):
            self._sheet.write_string(0, column, name, bold)

    def append(self, cells: Sequence[Any]) -> None:
        self._rows += 1
        check_size(self._rows, len(cells))
        for column, value in enumerate(checked_row(self._names, cells, f"row {self._rows}")):
            if value is None:
                continue
            kind, width = type(value), 0
            style = self._formats[kind]
            if kind is str:
                self._sheet.write_string(self._rows, column, value, style)
                width = len(value)
            elif kind is float:
                self._sheet.write_number(self._rows, column, _Unrounded(value), style)
            elif kind is bool:
                self._sheet.write_boolean(self._rows, column, value, style)
            else:
                self._sheet.write_datetime(self._rows, column, value, style)
                width = len(_FORMATS[kind])
            self._widths[column] = max(self._widths[column], width)

    def finish(self) -> None:
        self._sheet.freeze_panes(1, 0)
        self._sheet.autofilter(0, 0, self._rows, len(self._names) - 1)
        for column, width in enumerate(self._widths):
            self._sheet.set_column(column, column, min(width, _WIDTHS[1]) + 1)
