"""Rows from CSV, as spreadsheets save it. The header is the first line that has a `prompt` cell."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tprank.batch_job.rows import ROW_CHARS, Kind, Row, TextFile
from tprank.errors import InvalidRequest, TprankError
from tprank.protocol.requests import Parameters, quote

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\udffd"  # in a table of one column, a comma is part of the prompt
_HEADER_WITHIN = 100
_HEADER_CHARS = 2**16
_TRUTHS = {"true": True, "yes": True, "false": False, "no": False}
_NUMBER = re.compile(r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]{1,2})?", re.IGNORECASE)
_GROUPED = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")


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
        names = [_name(title) for title in self.titles]
        while not names[-1]:
            names.pop()
        return names

    @property
    def is_certain(self) -> bool:
        """Whether the line names a second column that we know, which a title or a row wouldn't."""
        return not {"id", *_PARAMETERS}.isdisjoint(self.names)

    def notes(self) -> Iterator[str]:
        """Notes on what a user could expect to be read otherwise."""
        if self.skipped:
            yield f"the header is on line {self.line}; the text above it is skipped"
        if parameters := [name for name in self.names if name in _PARAMETERS]:
            yield f"these columns set request parameters: {', '.join(parameters)}"
        if others := [quote(name) for name in self.names if name and name not in {"id", "prompt", *_PARAMETERS}]:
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
    """The header, of two lines in a row: one with a `prompt` cell may be a title, if the next has one too."""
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
            yield _row(file, header, names, number, line, record)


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


def _row(file: TextFile, header: Header, names: list[str], number: int, line: int, record: list[str]) -> Row:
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
            elif name in _PARAMETERS:
                fields |= {name: _parameter(name, cell)} if cell.strip(" ") else {}
            elif name != "id" and (name or cell):
                metadata[title.strip().strip('"') or f"column {column}"] = cell
    except InvalidRequest as fault:
        return Row(number, line, Kind.PLAIN, row_id, fault=fault)
    return Row(number, line, Kind.PLAIN, row_id, fields, metadata or None)


def _number(text: str) -> float:
    text = text.replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(text) or len(text) > 40:
        raise ValueError("is not a plain number")
    if "," in text and _GROUPED.fullmatch(text):
        raise ValueError(f"is ambiguous; write {text.replace(',', '')} or {text.replace(',', '.')}")
    return float(text.replace(",", "."))


def _whole(text: str) -> int:
    if re.fullmatch(r"[+-]?[0-9]{1,40}", text):
        return int(text)
    if _GROUPED.fullmatch(text):
        raise ValueError("is ambiguous; write the number without a separator")
    if not (value := _number(text)).is_integer() or "e" in text.lower():  # 1.23E+15 has lost its last digits
        raise ValueError("should be a whole number, in digits")
    return int(value)


def _truth(text: str) -> bool:
    if (value := (_TRUTHS | {"1": True, "0": False}).get(text.lower())) is None:
        raise ValueError("should be true or false")
    return value


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError("is not valid JSON") from None


def _strings(text: str) -> Any:
    """A cell as one string, or as a JSON list of them."""
    return _json(text) if text.startswith('["') else text


_READERS: dict[str, Callable[[str], Any]] = {"integer": _whole, "number": _number, "boolean": _truth}
_SPECIAL: dict[str, Callable[[str], Any]] = {
    "stop": _strings,
    "stop_token_ids": lambda text: _json(text) if text.startswith("[") else [_whole(text)],
    "logprobs": lambda text: _TRUTHS[text.lower()] if text.lower() in _TRUTHS else _whole(text),
    "early_stopping": lambda text: "never" if text.lower() == "never" else _truth(text),
}
_PARAMETERS: dict[str, Callable[[str], Any]] = {
    name: _SPECIAL.get(name) or _READERS.get(schema.get("anyOf", [schema])[0].get("type"), _json)
    for name, schema in Parameters.model_json_schema()["properties"].items()
} | {"max_new_tokens": _whole, "min_new_tokens": _whole, "images": _strings}


def _parameter(name: str, cell: str) -> Any:
    """A cell as a request parameter. A spreadsheet has only text, and spells numbers as its locale does."""
    try:
        return _PARAMETERS[name](cell if name == "stop" else cell.strip())
    except ValueError as error:
        raise InvalidRequest(f"{quote(cell)} {error}", name) from None
