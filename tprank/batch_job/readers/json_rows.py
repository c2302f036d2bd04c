"""Rows from JSON: an object a line, or objects that span lines, as in an array."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NoReturn

from tprank.batch_job.openai_lines import is_openai
from tprank.batch_job.readers.cells import cell_images, matching_columns, whole
from tprank.batch_job.readers.layout import InputLayout
from tprank.batch_job.readers.table import Record, Table
from tprank.batch_job.readers.text_file import ROW_CHARS, TextFile
from tprank.batch_job.rows import Kind, Row
from tprank.client.encoding import encode
from tprank.errors import InvalidRequest, TprankError
from tprank.protocol.faults import quote

_PIECE = 2**16
_BETWEEN = re.compile(r"(?:[\s,]+|(?:```|//|#).*)*+")
"""What may stand between rows: commas, comments, and the fence of a block that was copied from Markdown."""


class JsonTable(Table):
    """JSON objects, as requests or as data. The columns are the keys that any of them has."""

    format_name = "JSON"

    def __init__(self, file: TextFile, layout: InputLayout) -> None:
        self._file = file
        if layout.named:
            if not self.columns:
                line, _, fault = next(self._objects(), (0, None, None))
                raise TprankError(f"{file.path}, line {line}: {fault}" if fault else f"{file.path} has no rows")
            layout.check_named(str(file.path), self.columns)
            if len(first := list(islice(self._objects(), 2))) == 1 and _is_by_column(first[0][1]):
                cure = 'write an object a row, as pandas does with orient="records"'
                raise TprankError(f"{file.path} is one object that holds whole columns; {cure}")
        spelled = {name: self.columns[matching_columns(name, self.columns)[0]] for name in layout.named}
        self._id_key, self._image_key = (
            spelled.get(layout.id_column or "", "id"),
            spelled.get(layout.image_column or ""),
        )

    @cached_property
    def columns(self) -> list[str]:  # type: ignore[override]  # mypy takes a cached property to be read-only
        return list({name: None for _, cells, _ in self._objects() for name in cells})

    def records(self, columns: Sequence[int]) -> Iterator[Record]:
        names = [self.columns[column] for column in columns]
        return ((line, [cells.get(name) for name in names], fault) for line, cells, fault in self._objects())

    def requests(self, wanted: Callable[[int], bool]) -> Iterator[Row]:
        """The rows with these numbers, as tprank's own requests or OpenAI's."""
        for number, (line, text) in enumerate(_texts(self._file), 1):
            if wanted(number):
                yield _row(self._file, self._id_key, self._image_key, number, line, text)

    def _objects(self) -> Iterator[tuple[int, dict[str, Any], InvalidRequest | None]]:
        for line, text in _texts(self._file):
            try:
                yield line, _parse(self._file, text, _DATA), None
            except InvalidRequest as fault:
                yield line, {}, fault


def _is_by_column(cells: dict[str, Any]) -> bool:
    sizes = {len(cell) if isinstance(cell, list | dict) else 0 for cell in cells.values()}
    return len(sizes) == 1 and sizes != {0}


def _texts(file: TextFile) -> Iterator[tuple[int, str]]:
    lines = ((line, text) for line, text in file.lines() if not _BETWEEN.fullmatch(text))
    return _values(file) if _spans_lines(file) else lines


def _row(file: TextFile, id_key: str, image_key: str | None, number: int, line: int, text: str) -> Row:
    kind, row_id = Kind.JSON, None
    try:
        given = _parse(file, text, _STRICT).items()
        fields = {name: item if name == "metadata" else whole(item) for name, item in given if item is not None}
        kind = Kind.OPENAI if is_openai(fields) else Kind.JSON
        row_id = _take_id(fields, "custom_id" if kind is Kind.OPENAI else id_key)
        if image_key is not None and (paths := cell_images(fields.pop(image_key, None))):
            fields["images"] = paths
        metadata = fields.pop("metadata", None)
        if metadata is not None:
            encode("", {"metadata": metadata})  # it is copied to the output, which has to stay readable
    except InvalidRequest as fault:
        return Row(number, line, kind, row_id, fault=fault)
    return Row(number, line, kind, row_id, fields, metadata)


def _take_id(fields: dict[str, Any], name: str) -> str | int | None:
    value: str | int | None = fields.pop(name, None)
    if type(value) not in (str, int, type(None)):
        raise InvalidRequest("the id should be a string or a whole number", name)
    if isinstance(value, str) and not value.isascii():
        encode("", {name: value})
    return value


def _parse(file: TextFile, text: str, decoder: json.JSONDecoder) -> dict[str, Any]:
    if fault := file.fault(text):
        raise fault
    try:
        value = decoder.decode(text.strip())
    except json.JSONDecodeError as error:
        raise InvalidRequest(f"the row is not valid JSON: {_cause(error)} (character {error.pos + 1})") from None
    except (ValueError, RecursionError):
        raise InvalidRequest("the row is nested too deeply, or holds a number of thousands of digits") from None
    if not isinstance(value, dict):
        raise InvalidRequest('the row should be a JSON object, such as {"prompt": "Hello"}')
    return value


def _cause(error: json.JSONDecodeError) -> str:
    return (error.msg[0].lower() + error.msg[1:]).removesuffix(" at").removesuffix(" starting")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if name in found:
            raise InvalidRequest(f"the row gives {quote(name)} twice; keep one")
        found[name] = value
    return found


def _finite(word: str) -> float:
    if not math.isfinite(value := float(word)):
        raise InvalidRequest(f"the row holds {word[:40]}, which is not a number in JSON; write null for no value")
    return value


_STRICT = json.JSONDecoder(object_pairs_hook=_unique, parse_float=_finite, parse_constant=_finite)
_DATA = json.JSONDecoder(object_pairs_hook=_unique, parse_constant=lambda word: None if word == "NaN" else float(word))
_LENIENT = json.JSONDecoder(strict=False, parse_int=str)


def _spans_lines(file: TextFile) -> bool:
    """Whether the file is an array or indented objects. A first line that is merely broken makes it neither."""
    pieces = (piece for piece in file.pieces(_PIECE) if not _BETWEEN.fullmatch(piece))
    first, second = next(pieces, ""), next(pieces, "")
    if first.lstrip().startswith("["):
        return not (second and first.endswith("\n") and first.rstrip().endswith("]"))
    is_open = first.lstrip().startswith("{") and first.endswith("\n") and first.rstrip().endswith(("{", "[", ","))
    return is_open and second.lstrip().startswith(('"', "{")) and not second.startswith("{")


def _values(file: TextFile) -> Iterator[tuple[int, str]]:
    """The text of each value, and its line. After a fault nobody can say where the next row starts, so it is fatal."""
    text = _Buffer(file)
    in_array = text.next_character() == "["
    text.advance(in_array)
    while (character := text.next_character()) and not (in_array and character == "]"):
        yield text.line, text.value()
    if in_array and not character:
        text.fail("the array is never closed; the file may be cut short")
    text.advance(in_array)
    if text.next_character():
        text.fail("there is more after the array's end; put all rows in one array, or write an object a line")


class _Buffer:
    """The unread start of a file: as much as the next value needs."""

    def __init__(self, file: TextFile) -> None:
        self.line = 1
        self._path = file.path
        self._pieces = file.pieces(_PIECE)
        self._text = ""
        self._at = 0

    def advance(self, count: int) -> None:
        self.line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def next_character(self) -> str:
        """The next character that could start a value or end the array; none at the file's end."""
        while True:
            between = _BETWEEN.match(self._text, self._at)
            self.advance(len(between[0]) if between else 0)
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def value(self) -> str:
        while True:
            try:
                end = _LENIENT.raw_decode(self._text, self._at)[1]
            except RecursionError:
                self.fail("the row is nested too deeply")
            except json.JSONDecodeError as error:
                length = error.pos - self._at
                if not self._extend():
                    self.advance(length)
                    self.fail(f"the row is not valid JSON: {_cause(error)}; correct it, or write an object a line")
            else:
                length = end - self._at
                if end < len(self._text) or not self._extend():  # a number may go on in the next piece
                    value = self._text[self._at : self._at + length]
                    self.advance(length)
                    return value

    def fail(self, message: str) -> NoReturn:
        raise TprankError(f"{self._path}, line {self.line}: {message}")

    def _extend(self) -> bool:
        """Double what is unread, so that a long value is parsed only a few times. False if there is no more."""
        parts, added = [self._text[self._at :]], 0
        if len(parts[0]) > ROW_CHARS:
            return False
        while added < max(_PIECE, len(parts[0])) and (piece := next(self._pieces, None)) is not None:
            parts.append(piece)
            added += len(piece)
        self._text, self._at = "".join(parts), 0
        return added > 0
