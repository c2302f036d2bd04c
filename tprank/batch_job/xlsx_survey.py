"""What calamine doesn't tell of an .xlsx sheet: how far its cells reach, and which of them have no value.

calamine gives an error, and a formula that was never calculated, as an empty cell. It also allocates the whole
rectangle around a sheet's cells, so that has to be known before the sheet is opened.
"""

import posixpath
import zipfile
from xml.etree import ElementTree
from xml.parsers import expat

from tprank.batch_job.cells import NoValue

_FREE_AREA, _AREA_A_CELL = 2**22, 20  # calamine takes 32 bytes for each place in the rectangle
_NOT_CALCULATED = "a formula that was saved without its value; open the workbook in a spreadsheet, and save it again"
_DIGITS = "0123456789"


def _cell_name(line: int, column: int) -> str:
    """A cell's place as a spreadsheet shows it. Lines count from 1, and columns from 0."""
    letters = ""
    while column >= 0:
        column, letter = column // 26 - 1, column % 26
        letters = chr(ord("A") + letter) + letters
    return f"{letters}{line}"


class SheetSurvey:
    """One pass over a sheet's XML. `without_value` has its errors and uncalculated formulas, by line and column."""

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
