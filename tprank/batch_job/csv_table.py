"""CSV as spreadsheets save it. The header is the first line that names the columns which the job needs."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

from tprank.batch_job.cells import plain_name
from tprank.batch_job.layout import HEADER_WITHIN, Layout
from tprank.batch_job.rows import Record
from tprank.batch_job.table_rows import PARAMETERS
from tprank.batch_job.text_file import ROW_CHARS, TextFile
from tprank.errors import InvalidRequest, TprankError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\udffd"  # in a table of one column, a comma is part of the cell
_OPEN_CELL = re.compile(r'(?:^|[,;\t|])"(?:[^"]|"")*+\Z')
_HEADER_CHARS = 2**16


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    titles: list[str]  # as written; the last may be empty, since a spreadsheet pads every row to its widest
    skipped: int  # lines above it that hold text

    @property
    def padded(self) -> bool:
        """Whether the author puts spaces around the delimiters, which then aren't part of a cell."""
        return len(self.titles) > 1 and all(title.startswith(" ") for title in self.titles[1:] if title)

    @property
    def names(self) -> list[str]:
        names = [plain_name(title) for title in self.titles]
        while not names[-1]:
            names.pop()
        return names

    def is_certain(self, layout: Layout) -> bool:
        """Whether the line names two columns that we know, which a title or a row wouldn't."""
        return len({"id", *PARAMETERS, *layout.needed}.intersection(self.names)) > 1


def _top_lines(file: TextFile, layout: Layout) -> Iterator[tuple[int, dict[str, list[str]]]]:
    """The lines that could be the header, each with its cells by every delimiter that the file could have."""
    delimiters, lines = _DELIMITERS, islice(file.lines(), HEADER_WITHIN)
    for line, text in _joined(lines) if layout.templates else lines:
        if declared := re.fullmatch(r'"?sep=(.)"?[,;\s]*', text, re.IGNORECASE):
            delimiters = declared[1]
        elif text.strip(_DELIMITERS + ' "\n'):
            yield (
                line,
                {mark: next(csv.reader(io.StringIO(text[:_HEADER_CHARS]), delimiter=mark)) for mark in delimiters},
            )


def _joined(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """The lines, with those of a quoted cell as one, which has the last one's number."""
    text = ""
    for line, more in lines:
        text += more[:_HEADER_CHARS]
        if not (text.count('"') % 2 and _OPEN_CELL.search(text)):
            yield line, text
            text = ""


def _candidates(file: TextFile, layout: Layout) -> Iterator[Header | None]:
    for skipped, (line, splits) in enumerate(_top_lines(file, layout)):
        found = [(titles, mark) for mark, titles in splits.items() if layout.is_header(titles)]
        titles, mark = max(found, key=lambda split: len(split[0]), default=([], ""))
        yield Header(line, mark if len(titles) > 1 else _NO_DELIMITER, titles, skipped) if titles else None


def find_header(file: TextFile, layout: Layout) -> Header | None:
    first, others = None, []
    for header in _candidates(file, layout):
        if first is None:
            if header and header.is_certain(layout):
                return header
            first = header
        elif not layout.templates:
            return _header_or_title(file, layout, first, header)
        elif header and first.delimiter in (_NO_DELIMITER, header.delimiter):
            others.append(header)
    return first and [first, *others][layout.likeliest([header.titles for header in (first, *others)])]


def _header_or_title(file: TextFile, layout: Layout, first: Header, second: Header | None) -> Header:
    """The header, of two lines: one that names the needed column may be a title, if the other does too."""
    if second is None or len(second.names) == 1 or second.titles == first.titles:
        return first
    if second.is_certain(layout):
        return second
    raise TprankError(
        f"{file.path}: lines {first.line} and {second.line} could each be the header; delete the first if it is a "
        "title, or else put quotes round the second's text"
    )


class CsvTable:
    """A CSV file's cells, which are all text."""

    format_name = "CSV"

    def __init__(self, file: TextFile, layout: Layout) -> None:
        header = find_header(file, layout)
        if header is None:
            top = [(f"line {line}", max(splits.values(), key=len)) for line, splits in _top_lines(file, layout)]
            raise layout.no_header(file.path, top, ", or pass --format text for a prompt a line")
        if fault := file.fault("".join(header.titles)):
            raise TprankError(f"{file.path}, line {header.line}: {fault}")
        self._file, self._header, self._is_data = file, header, bool(layout.templates)
        self.columns = [title.strip().strip('"') for title in header.titles[: len(header.names)]]
        layout.check_header(f"{file.path}, line {header.line}", self.columns)

    def notes(self) -> Iterator[str]:
        if self._header.skipped:
            yield f"the header is on line {self._header.line}; the text above it is skipped"

    def records(self, columns: Sequence[int]) -> Iterator[Record]:
        for line, cells in _records(self._file, self._header):
            if isinstance(cells, InvalidRequest):
                yield line, [None] * len(columns), cells
            elif self._is_data and self._swallows_rows(cells):
                raise TprankError(
                    f"{self._file.path}, line {line}: a quote opens here and takes in what look like further rows; "
                    "save the table with its cells quoted, or as Parquet"
                )
            elif not _is_filler(cells, self._header) or (self._is_data and len(self.columns) == 1 and cells == [""]):
                fault = self._fault(cells)
                yield line, [cells[column] if column < len(cells) else None for column in columns], fault

    def _swallows_rows(self, cells: list[str]) -> bool:
        """Many programs write tabs with no quoting, so that a cell's own quote seems to open one."""
        if self._header.delimiter != "\t" or "\n" not in (text := "\t".join(cells)):
            return False
        return all(line.count("\t") + 1 == len(self._header.titles) for line in text.split("\n"))

    def _fault(self, cells: list[str]) -> InvalidRequest | None:
        if fault := self._file.fault("".join(cells)):
            return fault
        width = len(self.columns)
        if not width <= len(cells) <= len(self._header.titles) or "".join(cells[width:]).strip():
            advice = f"put quotes around a cell that holds {self._header.delimiter!r} or a line break"
            return InvalidRequest(f"the row has {len(cells)} cells and the header has {width}; {advice}")
        return None


def _is_filler(record: list[str], header: Header) -> bool:
    """Whether a record is empty, the header again after `cat`, or the fence of a block copied from Markdown."""
    return "".join(record).strip() in ("", "```") or (len(record) > 1 and record == header.titles)


def _records(file: TextFile, header: Header) -> Iterator[tuple[int, list[str] | InvalidRequest]]:
    csv.field_size_limit(max(csv.field_size_limit(), ROW_CHARS))
    lines = (text for _, text in islice(file.lines(), header.line, None))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    advice = 'put the whole cell in quotes, and write a quote inside it as ""'
    while True:
        line = header.line + reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error:
            if header.line + reader.line_num > line:  # the lines that it swallowed may be rows, or part of the cell
                raise TprankError(f"{file.path}, line {line}: a quote opens here and isn't closed; {advice}") from None
            yield line, InvalidRequest(f"a cell starts with a quote but doesn't end with one; {advice}")
