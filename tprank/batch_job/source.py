"""The input file as rows. It is read once in full before any request is sent, so that a fault in it is found early."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from tprank import charset
from tprank.batch_job import json_rows, table_rows
from tprank.batch_job.output import read_manifest
from tprank.batch_job.rows import Kind, Row, TextFile
from tprank.errors import InvalidRequest, TprankError
from tprank.terminal import say

Format = Literal["json", "csv", "text"]

_SUFFIXES: dict[str, Format] = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
_NAMES = {"json": "JSON", "csv": "CSV", "text": "text, a prompt a line"}
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')


class Source:
    """The input's rows, to be iterated over one pass at a time.

    `digest` covers what the rows say and not how they are saved. `raw_line` is that of the first JSON `prompt`.
    """

    def __init__(self, file: TextFile, given: Format | None = None) -> None:
        self.path = file.path
        self._file = file
        self._format = given or _SUFFIXES.get(file.path.suffix.lower()) or _format_of(file)
        self._header = table_rows.checked_header(file) if self._format == "csv" else None
        self.rows = 0
        self.raw_line: int | None = None
        kinds, digest = set(), hashlib.sha256()
        for row in self._read():
            self.rows += 1
            digest.update(row.canonical())
            if not row.fault:
                kinds.add(row.kind)
            if row.kind is Kind.JSON and "prompt" in row.fields:
                self.raw_line = self.raw_line or row.line
        if not self.rows:
            raise TprankError(f"{file.path} has no rows")
        self.digest = digest.hexdigest()
        self._is_openai = kinds == {Kind.OPENAI}

    @property
    def is_plain(self) -> bool:
        return self._format != "json"

    def notes(self) -> Iterator[str]:
        """Notes on how the file was understood."""
        name = "OpenAI batch lines" if self._is_openai else _NAMES[self._format]
        yield f"{self.path} has {self.rows:,} row{'s' * (self.rows != 1)} of {name}"
        if self._header:
            yield from self._header.notes()

    def __iter__(self) -> Iterator[Row]:
        for row in self._read():  # an unreadable line gets an error in the format of its neighbours
            yield replace(row, kind=Kind.OPENAI) if row.fault and self._is_openai else row

    def _read(self) -> Iterator[Row]:
        if self._header:
            return table_rows.read(self._file, self._header)
        return json_rows.read(self._file) if self._format == "json" else _text_rows(self._file)


def _text_rows(file: TextFile) -> Iterator[Row]:
    for number, (line, text) in enumerate(((line, text) for line, text in file.lines() if text.strip()), 1):
        try:
            file.check(text)
        except InvalidRequest as fault:
            yield Row(number, line, Kind.PLAIN, fault=fault)
        else:
            yield Row(number, line, Kind.PLAIN, fields={"prompt": text.rstrip()})


def open_source(stack: ExitStack, path: Path, encoding: str | None, given: Format | None, output: Path) -> Source:
    """The input. A guess may differ between releases, so a job keeps the encoding that gives the rows it began with."""

    def read(encoding: str | None) -> Source:
        return Source(stack.enter_context(closing(TextFile(path, encoding))), given)

    if not encoding and output.is_file() and output.stat().st_size and (manifest := read_manifest(output)):
        for candidate in charset.ENCODINGS:
            with suppress(TprankError):
                if (source := read(candidate)).digest == manifest.input:
                    if candidate != charset.DEFAULT:
                        say(f"tprank: {path} is read as {candidate}, as it was when {output} was begun")
                    return source
    return read(encoding)


def _format_of(file: TextFile) -> Format:
    """The format of a file whose name doesn't say. Excel saves tables as .txt, and people do the same with JSON."""
    start = ""
    for piece in file.pieces(1024):
        if len(start := (start + piece).lstrip()) > 1024:
            break
    if _STARTS_AS_JSON.match(start):
        return "json"
    header = table_rows.find_header(file)
    if header is None:
        return "text"
    if len(header.names) > 1 and not header.skipped and not header.padded:
        return "csv"
    raise TprankError(
        f"{file.path}, line {header.line}: this could be a table's header or a prompt; "
        "pass --format csv or --format text"
    )
