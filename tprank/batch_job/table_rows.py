"""Rows from CSV, as spreadsheets save it. The header is the first line that has a `prompt` cell."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tprank.batch_job import cells
from tprank.batch_job.rows import Kind, Row
from tprank.batch_job.text import ROW_CHARS, TextFile
from tprank.errors import InvalidRequest, TprankError
from tprank.protocol.requests import quote

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\udffd"  # in a table of one column, a comma is part of the prompt
_HEADER_WITHIN = 100
_HEADER_CHARS = 2**16


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    titles: list[str]
    """As written. The last ones may be empty, since a spreadsheet pads every row to its widest."""
    skipped: int
    """Lines above it that hold text."""

    @property
    def padded(self) -> bool:
        """Whether the author puts spaces around the delimiters, which then aren't part of a cell."""
        return len(self.titles) > 1 and all(title.startswith(" ") for title in self.titles[1:] if title)

    @property
    def names(self) -> list[str]:
        names = [_name(title) for title in self.titles]
        while not names[-1]:
            names.pop()
        return names

    @property
    def is_certain(self) -> bool:
        """Whether it names a second column that we know, which a title or a row wouldn't."""
        return not {"id", *cells.PARAMETERS}.isdisjoint(self.names)

    def notes(self) -> Iterator[str]:
        """What a user could expect to be read otherwise."""
        if self.skipped:
            yield f"the header is on line {self.line}; the text above it is skipped"
        if parameters := [name for name in self.names if name in cells.PARAMETERS]:
            yield f"these columns set request parameters: {', '.join(parameters)}"
        if others := [quote(name) for name in self.names if name and name not in {"id", "prompt", *cells.PARAMETERS}]:
            yield f"these columns are only copied to metadata: {', '.join(others)}"


def _name(title: str) -> str:
    return re.sub(r"[\s-]+", "_", title.strip().strip('"').lower())


def find_header(file: TextFile) -> Header | None:
    delimiters, skipped, first = _DELIMITERS, 0, None
    for line, text in islice(file.lines(), _HEADER_WITHIN):
        if declared := re.fullmatch(r'"?sep=(.)"?[,;\s]*', text, re.IGNORECASE):
            delimiters = declared[1]
        elif text.strip(_DELIMITERS + ' "\n'):
            splits = [(next(csv.reader([text[:_HEADER_CHARS]], delimiter=mark)), mark) for mark in delimiters]
            found = [(titles, mark) for titles, mark in splits if "prompt" in map(_name, titles)]
            titles, mark = max(found, key=lambda split: len(split[0]), default=([], ""))
            header = Header(line, mark if len(titles) > 1 else _NO_DELIMITER, titles, skipped) if titles else None
            if first:
                return _header_or_title(file, first, header)
            if header and header.is_certain:
                return header
            first = header
            skipped += 1
    return first


def _header_or_title(file: TextFile, first: Header, second: Header | None) -> Header:
    """A line with a `prompt` cell may be a title, if the next has one too."""
    if second is None or len(second.names) == 1 or second.titles == first.titles:
        return first
    if second.is_certain:
        return second
    raise TprankError(
        f"{file.path}: lines {first.line} and {second.line} could each be the header; delete the first if it is a "
        "title, or else put quotes round the second's prompt"
    )


def checked_header(file: TextFile) -> Header:
    header = find_header(file)
    if header is None:
        line, text = next(((line, text) for line, text in file.lines() if text.strip()), (0, ""))
        if not line:
            raise TprankError(f"{file.path} has no rows")
        raise TprankError(
            f"{file.path}, line {line}: no column is named 'prompt' in {quote(text.strip())} or below it; "
            "name one so in a header row, or pass --format text for a prompt a line"
        )
    try:
        file.check("".join(header.titles))
    except InvalidRequest as fault:
        raise TprankError(f"{file.path}, line {header.line}: {fault}") from None
    names = header.names
    for name in names:
        if name and names.count(name) > 1:
            raise TprankError(f"{file.path}, line {header.line}: two columns are named {quote(name)}; rename one")
    return header


def read(file: TextFile, header: Header) -> Iterator[Row]:
    names, number = header.names, 0
    for line, record in _records(file, header):
        if isinstance(record, InvalidRequest):
            number += 1
            yield Row(number, line, Kind.PLAIN, fault=record)
        elif not _is_filler(record, header):
            number += 1
            yield _row(file, header, names, Row(number, line, Kind.PLAIN), record)


def _is_filler(record: list[str], header: Header) -> bool:
    """An empty row, the header again after `cat`, or the fence of a block that was copied from Markdown."""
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


def _row(file: TextFile, header: Header, names: list[str], place: Row, record: list[str]) -> Row:
    row_id = None
    fields: dict[str, Any] = {}
    metadata = {}
    try:
        file.check("".join(record))
        if not len(names) <= len(record) <= len(header.titles) or "".join(record[len(names) :]).strip():
            advice = f"put quotes around a cell that holds {header.delimiter!r} or a line break"
            raise InvalidRequest(f"the row has {len(record)} cells and the header has {len(names)}; {advice}")
        if "id" in names:
            row_id = record[names.index("id")].strip() or None
        for column, (name, title, cell) in enumerate(zip(names, header.titles, record, strict=False), 1):
            if name == "prompt":
                fields[name] = cell if cell.strip() else ""
            elif name in cells.PARAMETERS:
                fields |= {name: cells.parameter(name, cell)} if cell.strip(" ") else {}
            elif name != "id" and (name or cell):
                metadata[title.strip().strip('"') or f"column {column}"] = cell
    except InvalidRequest as fault:
        return Row(place.number, place.line, place.kind, row_id, fault=fault)
    return Row(place.number, place.line, place.kind, row_id, fields, metadata or None)
