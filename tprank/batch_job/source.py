"""The input as rows. It is read once in full before any request is sent, so that a fault in it is found early."""

import hashlib
import os
import re
from array import array
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from tprank import charset
from tprank.batch_job import migration
from tprank.batch_job.openai_lines import POOLING_URLS
from tprank.batch_job.output import read_manifest
from tprank.batch_job.readers.csv_table import CsvTable, top_lines
from tprank.batch_job.readers.header import is_padded
from tprank.batch_job.readers.json_rows import JsonTable
from tprank.batch_job.readers.layout import InputLayout, no_prompt
from tprank.batch_job.readers.recordings import AudioRows, RecordingFolder, is_recording
from tprank.batch_job.readers.table import InputFile, Table
from tprank.batch_job.readers.table_rows import PromptRows, TemplateRows
from tprank.batch_job.readers.text_file import TextFile, TextTable
from tprank.batch_job.rows import Kind, Row, named_files
from tprank.errors import TprankError, UsageError
from tprank.terminal import counted, say

Format = Literal["json", "csv", "text"]

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".ods")
_SUFFIXES: dict[str, Format] = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "csv"}
_OPTION_FORMATS = {
    "sheet": (["workbook"], "a workbook"),
    "parameter_columns": (["csv", "workbook", "parquet"], "CSV, a workbook or Parquet"),
    "quoting": (["csv"], "CSV"),
    "id_column": (["json", "csv", "text", "workbook", "parquet"], "a table"),
    **dict.fromkeys(["header_lines", "column_names"], (["csv", "workbook"], "CSV or a workbook")),
}
_STARTS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:')
_MOST_FIELDS = 100  # that are remembered; data may have a key of its own in every row


class InputRows:
    """The input's rows, which `select` reads one pass at a time.

    `digest` covers what the rows say and not how they are saved. `fields` has the names that rows give values to, and
    `raw_line` is that of the first JSON `prompt`.
    """

    def __init__(self, path: Path, table: Table, layout: InputLayout) -> None:
        self.path, self.table = path, table
        self.folder = layout.folder_of(path)
        self._maker: TemplateRows | PromptRows | AudioRows | None = None  # none for JSON requests
        if layout.is_recordings or layout.audio_column:
            self._maker = AudioRows(table, layout)
        elif layout.templates:
            self._maker = TemplateRows(table, layout)
        elif not isinstance(table, JsonTable):
            self._maker = PromptRows(table, layout)
        self.rows = 0
        self.raw_line: int | None = None
        self.kinds: set[Kind] = set()
        self.fields: set[str] = set()
        self.has_pooling_lines = False  # OpenAI's lines that ask for no text
        self._names_files = False
        digest, ids, has_ids = hashlib.sha256(), array("q"), False
        for row in self._read(lambda _: True):
            self.rows += 1
            digest.update(row.canonical())
            has_ids |= row.given_id is not None
            if row.given_id is not None or not row.fault:
                ids.append(hash(str(row.id)))
            if not row.fault:
                self.kinds.add(row.kind)
                self.has_pooling_lines |= row.kind is Kind.OPENAI and row.fields.get("url") in POOLING_URLS
                self._names_files = self._names_files or bool(named_files(row, self.folder))
                if len(self.fields) < _MOST_FIELDS:
                    self.fields.update(row.fields)
            if row.kind is Kind.JSON and "prompt" in row.fields:
                self.raw_line = self.raw_line or row.line
        if not self.rows:
            raise TprankError(f"{path} has no rows")
        if self.kinds == {Kind.JSON} and not self.raw_line and "messages" not in self.fields:
            raise no_prompt(str(path), table.columns)
        self.digest = digest.hexdigest()
        self.repeated_ids = _repeats(ids) if has_ids else 0
        name = "OpenAI batch lines" if self.kinds == {Kind.OPENAI} else table.format_name
        self.notes = [f"{path} has {counted(self.rows, 'row')} of {name}", *table.notes()]
        self.notes += self._maker.notes() if self._maker else []

    @property
    def is_plain(self) -> bool:
        return self._maker is not None

    def select(self, wanted: Callable[[int], bool]) -> Iterator[Row]:
        """The rows whose numbers are wanted. An unreadable line gets an error in the format of its neighbours."""
        for row in self._read(wanted):
            yield replace(row, kind=Kind.OPENAI) if row.fault and self.kinds == {Kind.OPENAI} else row

    def named_files(self) -> Iterator[Path]:
        """The files that the rows name, of those that are there."""
        for row in self._read(lambda _: True) if self._names_files else ():
            yield from filter(os.path.isfile, named_files(row, self.folder))

    def names_model(self, names: Collection[str]) -> bool:
        """Whether some row gives one of these names as its `lora`, or as the `model` of an OpenAI line."""
        for row in self._read(lambda _: True):
            body = row.fields.get("body") if row.kind is Kind.OPENAI else None
            name = body.get("model") if isinstance(body, dict) else row.fields.get("lora")
            if isinstance(name, str) and name in names:
                return True
        return False

    def _read(self, wanted: Callable[[int], bool]) -> Iterator[Row]:
        if self._maker is None:
            assert isinstance(self.table, JsonTable)
            yield from self.table.requests(wanted)
            return
        for number, (line, cells, fault) in enumerate(self.table.records(self._maker.columns), 1):
            if wanted(number):
                yield Row(number, line, Kind.PLAIN, fault=fault) if fault else self._maker.row(number, line, cells)


def _repeats(hashes: "array[int]") -> int:
    """How many values equal an earlier one. Hashes take 8 bytes a row, where a set of the ids would take 100."""
    import numpy as np

    ordered = np.frombuffer(hashes, np.int64)
    ordered.sort()
    return int(np.count_nonzero(ordered[1:] == ordered[:-1]))


_READERS: dict[Format, Callable[[TextFile, InputLayout], Table]] = {
    "json": JsonTable,
    "csv": CsvTable,
    "text": TextTable,
}


def open_input(
    stack: ExitStack, path: Path, layout: InputLayout, encoding: str | None, given: Format | None, output: Path
) -> InputRows:
    """The input. A job that resumes is read as it was begun, unless that is plainly a misreading."""
    is_begun = output.is_file() and output.stat().st_size > 0
    layout = replace(layout, is_begun=is_begun)
    if layout.is_recordings:
        _check_options(path, layout, "recordings")
        return InputRows(path, RecordingFolder(path), layout)
    if is_recording(path) and path.is_file() and not given:
        raise UsageError(f"{path} is a recording; give the folder that holds it, or a table or list of paths")
    file = None if path.is_dir() else stack.enter_context(closing(InputFile(path)))
    is_workbook = file is not None and not given and _is_workbook(file)
    if file is None or (not given and (file.head.startswith(b"PAR1\x15") or path.suffix.lower() == ".parquet")):
        from tprank.batch_job.readers.parquet import ParquetTable

        _check_options(path, layout, "parquet")
        return InputRows(path, ParquetTable(path, layout), layout)
    if is_workbook:
        from tprank.batch_job.readers.workbook import SheetTable

        _check_options(path, layout, "workbook")
        return InputRows(path, SheetTable(file, layout), layout)

    def read(encoding: str | None) -> InputRows:
        text = TextFile(file, encoding)
        text_format = given or _SUFFIXES.get(text.suffix) or _format_of(text, layout)
        _check_options(path, layout, text_format)
        return InputRows(path, _READERS[text_format](text, layout), layout)

    def gives(digest: str, encoding: str) -> InputRows | None:
        with suppress(TprankError):
            if (source := read(encoding)).digest == digest:
                return source
        return None

    if not encoding and is_begun and (manifest := read_manifest(output)):
        for candidate in migration.GUESSED_ENCODINGS:
            if source := gives(manifest.input, candidate):
                texts = TextFile(file, candidate).readings() if candidate == migration.GUESSED_CODE_PAGE else {}
                if not all(gives(manifest.input, other) for other in texts):
                    _doubt_code_page(path, output, candidate, texts)
                return source
    return read(encoding)


def _doubt_code_page(path: Path, output: Path, taken: str, texts: dict[str, str]) -> None:
    """Show a begun job's other readings, and refuse it if its own is not among the plausible ones."""
    doubt = f"{output} was begun with {path} taken for {taken}, and that could read {charset.excerpts(texts)}"
    cure = "delete the output and start over with the right --encoding"
    if taken not in texts:
        raise TprankError(f"{doubt}; {cure}, or resume with --encoding {taken}")
    say(f"tprank: warning: {doubt}; if {taken} is wrong, {cure}")


def _check_options(path: Path, layout: InputLayout, file_format: str) -> None:
    """Refuse an option that says how to read another format."""
    for option, (formats, description) in _OPTION_FORMATS.items():
        if getattr(layout, option) is not None and file_format not in formats:
            raise UsageError(f"this option goes with {description}, which {path} is not", option)


def _is_workbook(file: InputFile) -> bool:
    """The name counts too, or a workbook that is damaged at its start would be read as prompts."""
    return file.head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")) or file.path.suffix.lower() in WORKBOOK_SUFFIXES


def _format_of(file: TextFile, layout: InputLayout) -> Format:
    """The format of a file whose name doesn't say. Excel saves tables as .txt, and people do the same with JSON."""
    start = ""
    for piece in file.pieces(1024):
        if len(start := (start + piece).lstrip()) > 1024:
            break
    if _STARTS_AS_JSON.match(start):
        return "json"
    if layout.header_lines or layout.column_names or layout.quoting:
        return "csv"
    _, top = top_lines(file, layout)
    named = next((line for line in top if layout.is_header(line.cells)), None)
    if named is None:
        return "text"
    # Plain text has no other column than `prompt`.
    if layout.needed != {"prompt"} or (named is top[0] and named.width > 1 and not is_padded(named.cells)):
        return "csv"
    raise TprankError(
        f"{file.path}, line {named.number}: this could be a table's header or a prompt; "
        "pass --format csv or --format text"
    )
