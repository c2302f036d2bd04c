"""CSV as spreadsheets, statistics packages and Spark save it."""

import csv
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import islice, zip_longest

from tprank.batch_job.readers.header import HEADER_WITHIN, TopLine, find_header, is_padded, no_header
from tprank.batch_job.readers.layout import InputLayout, Quoting
from tprank.batch_job.readers.table import Record, Table
from tprank.batch_job.readers.text_file import ROW_CHARS, TextFile
from tprank.errors import InvalidRequest, TprankError, UsageError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\udffd"  # in a table of one column, a comma is part of the cell
_DECLARED = re.compile(r'"?sep=(.)"?[,;\s]*', re.IGNORECASE)
_ALL_QUOTED = re.compile(r'"[^"]*"(?:([,;\t| ])"[^"]*")+\n')
_TOP_FILE_LINES = 10 * HEADER_WITHIN  # under a wrong delimiter, a quote may stay open to the end of the file
_QUOTE_ADVICE = (
    'put the whole cell in quotes, and write a quote inside it as ""; or pass --quoting backslash if the file has \\" '
    "for that, or --quoting none if its quotes are plain text"
)


def top_lines(file: TextFile, layout: InputLayout) -> tuple[str, list[TopLine]]:
    """The delimiter that gives the needed columns soonest, or else the most cells, and the top lines split by it."""
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARS))
    start, delimiters = layout.header_lines[0] if layout.header_lines else 1, _DELIMITERS
    line, text = next(((line, text) for line, text in file.lines() if text.strip()), (0, ""))
    if declared := _DECLARED.fullmatch(text):
        start, delimiters = max(start, line + 1), declared[1]
    elif (quoted := _ALL_QUOTED.fullmatch(text)) and quoted[1] == " ":  # R's write.table
        delimiters += " "

    def fit(delimiter: str) -> tuple[float, int, int]:
        lines = _split(file, start, delimiter, layout)
        if layout.column_names is not None:
            return sum(len(line.cells) == len(layout.column_names) for line in lines), 0, 0
        sizes = [(line.number, len(line.cells), layout.is_header(line.cells)) for line in lines]
        named = [(number, size) for number, size, is_header in sizes if is_header]
        if not named:
            return -math.inf, sum(size for _, size, _ in sizes[:3]), 0
        return -named[0][0], named[0][1], max(size for _, size in named)

    delimiter = max(delimiters, key=fit)
    return delimiter, list(_split(file, start, delimiter, layout))


def _split(file: TextFile, start: int, delimiter: str, layout: InputLayout) -> Iterator[TopLine]:
    texts = (text for _, text in islice(file.lines(), start - 1, start + _TOP_FILE_LINES))
    reader = csv.reader(texts, delimiter=delimiter, quotechar=None if layout.quoting == "none" else '"')
    number, left = start, HEADER_WITHIN
    with suppress(csv.Error):  # a cell of no end, which is reported when the rows are read
        while left and (cells := next(reader, None)) is not None:
            if any(cell.strip(_DELIMITERS + ' "') for cell in cells):
                left -= 1
                yield TopLine(number, start + reader.line_num - 1, cells)
            number = start + reader.line_num


class CsvTable(Table):
    """A CSV file's cells, which are all text."""

    format_name = "CSV"

    def __init__(self, file: TextFile, layout: InputLayout) -> None:
        delimiter, top = top_lines(file, layout)
        header = find_header(str(file.path), top, layout)
        if header is None:
            advice = "" if layout.templates else ", or pass --format text for a prompt a line"
            raise no_header(str(file.path), [(f"line {line.number}", line.cells) for line in top], layout, advice)
        if fault := file.fault("".join(header.titles)):
            raise TprankError(f"{file.path}, line {header.line}: {fault}")
        self._file, self._header, self._layout = file, header, layout
        self._delimiter = delimiter if len(header.titles) > 1 else _NO_DELIMITER
        has_row_names = self._has_row_names([line for line in top if line.number > header.end])
        self._titles = ["", *header.titles] if has_row_names else header.titles
        self.columns = [title.strip().strip('"') for title in self._titles]
        layout.check_header(f"{file.path}, line {header.line}", self.columns)
        while not self.columns[-1]:  # a spreadsheet pads every line to its widest
            self.columns.pop()
        self.columns += [""] * self._untitled_columns()

    def notes(self) -> Iterator[str]:
        yield from self._header.notes
        if self._quoting == "backslash" and not self._layout.quoting:
            yield "a backslash escapes a quote in it, as Spark and R write one (--quoting names another way)"

    def records(self, columns: Sequence[int]) -> Iterator[Record]:
        for line, cells in self._rows(self._quoting):
            if isinstance(cells, InvalidRequest):
                yield line, [None] * len(columns), cells
            else:
                fault = self._file.fault("".join(cells)) or self._misfit(cells)
                yield line, [cells[column] if column < len(cells) else None for column in columns], fault

    def _has_row_names(self, rows: list[TopLine]) -> bool:
        """Whether R's write.table wrote the file: it quotes every title and row name, and has no title for those."""
        if min((len(row.cells) for row in rows), default=0) != len(self._header.titles) + 1:
            return False
        texts = dict(islice(self._file.lines(), self._header.line - 1, rows[0].number))
        is_quoted = bool(_ALL_QUOTED.fullmatch(texts[self._header.line])) and texts[rows[0].number].startswith('"')
        return is_quoted and any(row.cells[-1] for row in rows)

    def _untitled_columns(self) -> int:
        """How many columns after the last title hold data. None do if a row lacks them: it may be a stray delimiter."""
        if len(self.columns) == len(self._titles):
            return 0
        used = 0
        for _, cells in self._rows(self._quoting):
            if isinstance(cells, list) and len(cells) < len(self._titles):
                return 0
            if isinstance(cells, list) and len(cells) == len(self._titles):
                filled = (count for count, cell in enumerate(cells[len(self.columns) :], 1) if cell.strip())
                used = max(used, max(filled, default=0))
        return used

    @cached_property
    def _quoting(self) -> Quoting:
        """How the file writes a quote inside a cell: the one way in which it is well-formed."""
        if self._layout.quoting:
            return self._layout.quoting
        line = next((line for line, text in self._file.lines() if '\\"' in text), None)
        if line is None:
            return "double"
        doubled, escaped = self._faults("double"), self._faults("backslash")
        if doubled and not escaped:
            return "backslash"
        pairs = zip_longest(self._rows("double"), self._rows("backslash"))
        if escaped < doubled or (not escaped and any(one != other for one, other in pairs)):
            raise UsageError(
                f'{self._file.path}, line {line}: \\" may be a quote with a backslash as its escape, as Spark and R '
                "write one, or a backslash and a quote; pass --quoting backslash or --quoting double"
            )
        return "double"

    def _faults(self, quoting: Quoting) -> float:
        """How many rows are ill-formed with this quoting."""
        try:
            rows = self._rows(quoting)
            return sum(not isinstance(cells, list) or self._misfit(cells) is not None for _, cells in rows)
        except TprankError:
            return math.inf

    def _rows(self, quoting: Quoting) -> Iterator[tuple[int, list[str] | InvalidRequest]]:
        """Each row's line, and its cells or why they can't be told apart."""
        above, path = self._header.end, self._file.path
        texts: Iterable[str] = (text for _, text in islice(self._file.lines(), above, None))
        reader = csv.reader(
            _with_doubled_quotes(texts, self._delimiter) if quoting == "backslash" else texts,
            delimiter=self._delimiter,
            quotechar=None if quoting == "none" else '"',
            skipinitialspace=is_padded(self._titles),
            strict=True,
        )
        while True:
            line = above + reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error:
                if above + reader.line_num > line:  # the lines that it swallowed may be rows, or part of the cell
                    problem = f"{path}, line {line}: a quote opens here and isn't closed; {_QUOTE_ADVICE}"
                    raise TprankError(problem) from None
                yield line, InvalidRequest(f"a cell starts with a quote but doesn't end with one; {_QUOTE_ADVICE}")
                continue
            if above + reader.line_num > line and self._swallows_rows(cells):
                raise TprankError(
                    f"{path}, line {line}: a quote opens here and takes in what look like further rows; "
                    "pass --quoting none if they are rows, or --quoting double if they are one cell"
                )
            if not self._is_filler(cells):
                yield line, cells

    def _swallows_rows(self, cells: list[str]) -> bool:
        """Many programs write tabs with no quoting, so that a cell's own quote seems to open one."""
        if self._delimiter != "\t" or self._layout.quoting:
            return False
        return all(line.count("\t") + 1 == len(self._titles) for line in "\t".join(cells).split("\n"))

    def _is_filler(self, cells: list[str]) -> bool:
        """Whether a line is empty, the header again after `cat`, or the fence of a block copied from Markdown."""
        if cells == [""] and len(self._titles) == 1 and self._layout.templates:  # `""` is a lone column's empty cell
            return False
        return "".join(cells).strip() in ("", "```") or (len(cells) > 1 and cells == self._header.titles)

    def _misfit(self, cells: list[str]) -> InvalidRequest | None:
        width = len(self.columns)
        if width <= len(cells) <= len(self._titles) and not "".join(cells[width:]).strip():
            return None
        advice = f"put quotes around a cell that holds {self._delimiter!r} or a line break"
        return InvalidRequest(f"the row has {len(cells)} cells and the header has {width}; {advice}")


def _with_doubled_quotes(texts: Iterable[str], delimiter: str) -> Iterator[str]:
    """Lines whose quoted cells have backslash escapes, as standard CSV.

    The csv module's `escapechar` won't do: it drops every backslash, and these files escape only `"` and `\\`.
    """
    quoted = re.compile(rf'(?:^|(?<={re.escape(delimiter)}))"((?:[^"\\]|\\.)*+)("+|\Z)', re.DOTALL)
    is_open = False

    def standard(cell: re.Match[str]) -> str:
        nonlocal is_open
        is_open = not cell[2]
        content = re.sub(r'\\(["\\])', r"\1", cell[1]).replace('"', '""')
        # A doubled quote is an error in such a file, so it is spelled in a way that the reader refuses.
        return '"' + content + ('"?' if len(cell[2]) > 1 else cell[2])

    for text in texts:
        yield quoted.sub(standard, '"' + text)[1:] if is_open else quoted.sub(standard, text)
