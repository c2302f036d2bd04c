"""A workbook's sheet as a table. calamine holds the whole sheet in memory."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from tprank.batch_job.cells import cell_text, whole
from tprank.batch_job.layout import HEADER_WITHIN, Layout, listed
from tprank.batch_job.rows import InputFile, Record, UsageError
from tprank.errors import TprankError
from tprank.protocol.requests import quote

_UNPACKED_BYTES = 2**30


class _Line(NamedTuple):
    number: int
    titles: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.titles))


class SheetTable:
    """The sheet that --sheet names, or else the only visible one that has the needed columns."""

    format_name = "a workbook"

    def __init__(self, file: InputFile, layout: Layout) -> None:
        with _reading(file):
            _check_size(file)
            with CalamineWorkbook.from_filelike(file.from_start()) as book:
                self._is_alone = len(book.sheet_names) == 1
                self._sheet, self._header = _choose_sheet(file, book, layout)
        self._has_title = _top_lines(self._sheet)[0] != self._header
        used = {column for column, title in enumerate(self._header.titles) if title}
        for _, cells in self._rows():
            used.update(column for column, cell in enumerate(cells) if cell != "")
        self._used = sorted(used)
        self.columns = [self._header.titles[column] for column in self._used]
        layout.check_header(f"{file.path}, {_place(self._sheet, self._header)}", self.columns)

    def notes(self) -> Iterator[str]:
        if not self._is_alone:
            yield f"they are those of the sheet {quote(self._sheet.name)} (--sheet names another)"
        if self._has_title:
            yield f"the header is on line {self._header.number}; the text above it is skipped"

    def records(self, columns: Sequence[int]) -> Iterator[Record]:
        wanted = [self._used[column] for column in columns]
        for line, cells in self._rows():
            yield line, [_value(cells[column]) for column in wanted], None

    def _rows(self) -> Iterator[tuple[int, list[Any]]]:
        """The rows below the header, but for empty ones and the header over again."""
        for line, cells in islice(enumerate(self._sheet.iter_rows(), 1), self._header.number, None):
            if any(not isinstance(cell, str) or cell.strip() for cell in cells) and (
                self._header.filled == 1 or cells != self._header.titles
            ):
                yield line, cells


def _value(cell: Any) -> Any:
    """A cell's value, with the 15 digits that a spreadsheet shows, so that 1.1 * 3 is 3.3."""
    if type(cell := whole(cell)) is float:
        return whole(float(f"{cell:.15g}"))
    return None if cell == "" else cell


def _choose_sheet(file: InputFile, book: CalamineWorkbook, layout: Layout) -> tuple[CalamineSheet, _Line]:
    worksheets = [about for about in book.sheets_metadata if about.typ == SheetTypeEnum.WorkSheet]
    if layout.sheet is None:
        names = [about.name for about in worksheets if about.visible == SheetVisibleEnum.Visible]
    elif not (names := [about.name for about in worksheets if about.name.casefold() == layout.sheet.casefold()]):
        there = listed([about.name for about in worksheets])
        raise UsageError(f"{file.path} has no sheet {quote(layout.sheet)}; {there}", "sheet")
    found, others = [], []
    for sheet in map(book.get_sheet_by_name, names):
        if header := _find_header(top := _top_lines(sheet), layout):
            found.append((sheet, header))
        else:
            others += [(_place(sheet, line), line.titles) for line in top]
    if len(found) > 1:
        there = listed([sheet.name for sheet, _ in found])
        raise UsageError(f"has to choose among the sheets of {file.path} that have the columns; {there}", "sheet")
    if not found:
        raise layout.no_header(file.path, others)
    return found[0]


def _place(sheet: CalamineSheet, line: _Line) -> str:
    return f"sheet {quote(sheet.name)}, line {line.number}"


def _top_lines(sheet: CalamineSheet) -> list[_Line]:
    rows = enumerate(sheet.iter_rows() if sheet.height else (), 1)
    lines = (_Line(number, [cell_text(cell).strip() for cell in cells]) for number, cells in rows)
    return [line for line in islice(lines, HEADER_WITHIN) if line.filled]


def _find_header(top: list[_Line], layout: Layout) -> _Line | None:
    found = [line for line in top if layout.is_header(line.titles)]
    return found[layout.likeliest([line.titles for line in found])] if found else None


def _check_size(file: InputFile) -> None:
    if file.head.startswith(b"PK"):
        with zipfile.ZipFile(file.from_start()) as archive:
            if sum(member.file_size for member in archive.infolist()) > _UNPACKED_BYTES:
                raise TprankError(
                    f"{file.path} unpacks to more than {_UNPACKED_BYTES // 2**30} GiB, which is a workbook's limit; "
                    "save the sheet as CSV"
                )
            if damaged := archive.testzip():  # which also proves those sizes
                raise zipfile.BadZipFile(f"its part {quote(damaged)} is damaged")


@contextlib.contextmanager
def _reading(file: InputFile) -> Iterator[None]:
    try:
        yield
    except (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise TprankError(f"can't read {file.path} as a workbook: {error}") from None
