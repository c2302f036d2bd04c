"""A workbook's sheet as a table. calamine holds the whole sheet in memory."""

import contextlib
import posixpath
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any
from xml.etree import ElementTree
from xml.parsers import expat

from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from tprank.batch_job.readers.cells import NoValue, cell_text, plain_name, whole
from tprank.batch_job.readers.header import HEADER_WITHIN, Header, TopLine, find_header, no_header
from tprank.batch_job.readers.layout import InputLayout, listed
from tprank.batch_job.readers.table import InputFile, Record, Table
from tprank.errors import TprankError, UsageError
from tprank.protocol.faults import quote

_UNPACKED_BYTES = 2**30
_DAMAGE = (CalamineError, zipfile.BadZipFile, zlib.error, EOFError, ElementTree.ParseError, expat.ExpatError, KeyError)
_FREE_AREA, _AREA_A_CELL = 2**22, 20  # calamine takes 32 bytes for each place in the rectangle
_NOT_CALCULATED = "a formula that was saved without its value; open the workbook in a spreadsheet, and save it again"
_DIGITS = "0123456789"


class _Sheet:
    """A sheet's cells as its user sees them. `archive` is the workbook's, if that is an .xlsx file."""

    def __init__(self, file: InputFile, book: CalamineWorkbook, archive: zipfile.ZipFile | None, name: str) -> None:
        self.name, self.place = name, f"{file.path}, sheet {quote(name)}"
        self._without_value: dict[int, dict[int, NoValue]] = {}
        self._is_surveyed = archive is not None
        if archive:
            survey = _SheetSurvey(archive, name)
            if stray := survey.stray_cells:
                raise TprankError(
                    f"{self.place} is nearly empty, but reaches as far as {' and '.join(stray)}; "
                    "clear what is stray there, name another sheet with --sheet, or save this one as CSV"
                )
            self._without_value = survey.without_value
        self._values = book.get_sheet_by_name(name)

    def top_lines(self, layout: InputLayout) -> list[TopLine]:
        lines = islice(self._lines(layout.header_lines[0] - 1 if layout.header_lines else 0), HEADER_WITHIN)
        return [TopLine(line, line, [cell_text(cell).strip() for cell in cells]) for line, cells in lines]

    def rows(self, above: int) -> Iterator[tuple[int, list[Any]]]:
        """The lines after the first `above` that aren't blank. Each cell of a merged range has the range's value."""
        ranges = sorted((each for each in self._values.merged_cell_ranges or () if each[0][0] >= above), reverse=True)
        merged: list[tuple[int, range, Any]] = []  # the open ranges: each one's last line, columns and value
        for line, cells in self._lines(above):
            while ranges and ranges[-1][0][0] < line:
                (top, left), (bottom, right) = ranges.pop()
                if top + 1 == line and left < len(cells):
                    merged.append((bottom + 1, range(left, min(right + 1, len(cells))), cells[left]))
            merged = [each for each in merged if each[0] >= line]
            for _, columns, value in merged:
                cells[columns.start : columns.stop] = [value] * len(columns)
            yield line, cells

    def require_no_lost_cell(self, above: int, columns: list[int]) -> None:
        """Refuse an empty cell in these columns after the first `above` lines, unless it is known to be empty."""
        if self._is_surveyed or self._values.end is None:
            return
        filled = {line for line, cells in self.rows(above) if "" not in _picked(cells, columns)}
        for line in range(above + 1, self._values.end[0] + 2):
            if line not in filled:
                raise TprankError(
                    f"{self.place}, line {line}: a cell that the job needs reads as empty, which in this format may "
                    "also be an error such as #N/A, or part of a merged range; save the workbook as .xlsx"
                )

    def _lines(self, above: int) -> Iterator[tuple[int, list[Any]]]:
        """The lines after the first `above` that aren't blank, all of one length and from column A on."""
        last_row, last_column = self._values.end or (-1, -1)
        width = 1 + max([last_column, *map(max, self._without_value.values())])
        rows = self._values.iter_rows() if self._values.height else iter(())
        for line in range(1, max([last_row + 1, *self._without_value]) + 1):
            values = next(rows, [])  # they start at the first column that has one
            is_blank = values.count("") == len(values) or all(type(cell) is str and not cell.strip() for cell in values)
            if line > above and (not is_blank or line in self._without_value):
                cells: list[Any] = [*[""] * (last_column + 1 - len(values)), *values, *[""] * (width - last_column - 1)]
                for column, cell in self._without_value.get(line, {}).items():
                    cells[column] = cell
                yield line, cells


class SheetTable(Table):
    """The sheet that --sheet names, or else the only visible one that has the needed columns."""

    format_name = "a workbook"

    def __init__(self, file: InputFile, layout: InputLayout) -> None:
        with _reading(file):
            _check_size(file)
            with CalamineWorkbook.from_filelike(file.from_start()) as book:
                self._is_alone = len(book.sheet_names) == 1
                self._sheet, self._header = _choose_sheet(file, book, layout)
        titles = {column: title for column, title in enumerate(self._header.titles) if title}
        used = set(titles)
        for _, cells in self._rows():
            used.update(column for column, cell in enumerate(cells) if cell != "")
        self._used = sorted(used)
        self.columns = [titles.get(column, "") for column in self._used]
        layout.check_header(f"{self._sheet.place}, line {self._header.line}", self.columns)
        needed = [column for column, title in titles.items() if plain_name(title) in layout.needed]
        self._sheet.require_no_lost_cell(self._header.end, needed)

    def notes(self) -> Iterator[str]:
        if not self._is_alone:
            yield f"they come from the sheet {quote(self._sheet.name)} (--sheet names another)"
        yield from self._header.notes

    def records(self, columns: Sequence[int]) -> Iterator[Record]:
        wanted = [self._used[column] for column in columns]
        for line, cells in self._rows():
            yield line, list(map(_value, _picked(cells, wanted))), None

    def _rows(self) -> Iterator[tuple[int, list[Any]]]:
        """The rows below the header, but for the header over again."""
        titles = self._header.titles
        has_one_column = sum(map(bool, titles)) == 1
        return (row for row in self._sheet.rows(self._header.end) if has_one_column or row[1] != titles)


def _picked(cells: list[Any], columns: list[int]) -> list[Any]:
    return [cells[column] if column < len(cells) else "" for column in columns]


def _value(cell: Any) -> Any:
    """A cell's value, with the 15 digits that a spreadsheet shows, so that 1.1 * 3 is 3.3."""
    if type(cell := whole(cell)) is float:
        return whole(float(f"{cell:.15g}"))
    return None if cell == "" else cell


def _choose_sheet(file: InputFile, book: CalamineWorkbook, layout: InputLayout) -> tuple[_Sheet, Header]:
    worksheets = [about for about in book.sheets_metadata if about.typ == SheetTypeEnum.WorkSheet]
    if layout.sheet is None:
        names = [about.name for about in worksheets if about.visible == SheetVisibleEnum.Visible]
    elif not (names := [about.name for about in worksheets if about.name.casefold() == layout.sheet.casefold()]):
        there = listed([about.name for about in worksheets])
        raise UsageError(f"{file.path} has no sheet {quote(layout.sheet)}; {there}", "sheet")
    archive = zipfile.ZipFile(file.from_start()) if file.head.startswith(b"PK") else None
    is_xlsx = archive is not None and "xl/workbook.xml" in archive.namelist()
    found: list[tuple[_Sheet, Header | UsageError]] = []  # with the question about its header, if that is in doubt
    others = []
    for name in names:
        sheet = _Sheet(file, book, archive if is_xlsx else None, name)
        top = sheet.top_lines(layout)
        try:
            if top and (header := find_header(sheet.place, top, layout)):
                found.append((sheet, header))
            else:
                others += [(f"sheet {quote(name)}, line {line.number}", line.cells) for line in top]
        except UsageError as doubt:
            found.append((sheet, doubt))
    if len(found) > 1:
        there = listed([sheet.name for sheet, _ in found])
        raise UsageError(f"several sheets of {file.path} have the columns, so name one; {there}", "sheet")
    if not found:
        raise no_header(str(file.path), others, layout)
    sheet, outcome = found[0]
    if isinstance(outcome, UsageError):
        raise UsageError(outcome.message + ("; --sheet names another sheet" if others else ""))
    return sheet, outcome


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
    except (*_DAMAGE, OSError, RuntimeError, ValueError) as error:
        raise TprankError(f"can't read {file.path} as a workbook: {error}") from None


class _SheetSurvey:
    """One pass over an .xlsx sheet's XML, for what calamine doesn't tell.

    calamine gives an error, and a formula that was never calculated, as an empty cell: `without_value` has those, by
    line and column. It also allocates the whole rectangle around a sheet's cells, so that has to be known beforehand.
    """

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self.without_value: dict[int, dict[int, NoValue]] = {}
        self._cells = self._line = self._column = 0
        self._lowest = self._rightmost = (0, 0)  # each a line and a column
        self._type: str | None = None
        self._texts: dict[str, str] = {}  # of the open cell's formula and value
        self._element = ""
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        # XlsxWriter, and so pandas, stores 0 for every formula, and asks the spreadsheet to calculate them.
        self._has_placeholders = any(each.get("fullCalcOnLoad") in ("1", "true") for each in book.iterfind("{*}calcPr"))
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._characters
        with archive.open(_part(archive, book, name)) as part:
            parser.ParseFile(part)

    @property
    def stray_cells(self) -> list[str]:
        """The outermost cells, if the rectangle that they span is far larger than the cells in it."""
        if self._lowest[0] * (self._rightmost[1] + 1) <= max(_FREE_AREA, _AREA_A_CELL * self._cells):
            return []
        return [_cell_name(*place) for place in dict.fromkeys([self._lowest, self._rightmost])]

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._element = element = tag.rpartition(":")[2]
        if element == "c":
            self._type, self._texts = attributes.get("t"), {}
            place = attributes.get("r")
            self._column = _column_number(place.rstrip(_DIGITS)) if place else self._column + 1
        elif element == "row":
            self._line, self._column = int(attributes.get("r", self._line + 1)), -1
        elif element in ("f", "v", "is"):
            self._texts[element] = ""

    def _characters(self, text: str) -> None:
        if self._element in ("f", "v"):
            self._texts[self._element] += text

    def _end(self, tag: str) -> None:
        self._element = ""
        if not self._texts or tag.rpartition(":")[2] != "c":
            return
        self._cells += 1
        if self._line > self._lowest[0]:
            self._lowest = self._line, self._column
        if self._column >= self._rightmost[1]:
            self._rightmost = self._line, self._column
        if cell := self._without_value():
            self.without_value.setdefault(self._line, {})[self._column] = cell

    def _without_value(self) -> NoValue | None:
        value = self._texts.get("v")
        if self._type == "e" and value:
            return NoValue(value, f"the error {value}; correct the cell, or clear it")
        if "f" not in self._texts or "is" in self._texts or (self._type == "str" and value is not None):
            return None
        if not value or (value == "0" and self._has_placeholders):
            return NoValue(f"={self._texts['f']}", _NOT_CALCULATED)
        return None


def _cell_name(line: int, column: int) -> str:
    """A cell's place as a spreadsheet shows it. Lines count from 1, and columns from 0."""
    letters = ""
    while column >= 0:
        column, letter = column // 26 - 1, column % 26
        letters = chr(ord("A") + letter) + letters
    return f"{letters}{line}"


def _column_number(letters: str) -> int:
    number = 0
    for letter in letters.upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _part(archive: zipfile.ZipFile, book: ElementTree.Element, name: str) -> str:
    """The archive's member that holds a sheet. Raises KeyError if there is none."""
    sheet = {each.get("name"): each for each in book.iterfind("{*}sheets/{*}sheet")}[name]
    attributes = {key.rpartition("}")[2]: value for key, value in sheet.items()}
    relations = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    target = {each.get("Id"): each.get("Target", "") for each in relations}[attributes["id"]]
    members = {member.lower(): member for member in archive.namelist()}
    return members[posixpath.normpath(posixpath.join("/xl", target)).lstrip("/").lower()]
