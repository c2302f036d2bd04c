"""The file of --table: the input's columns beside the results, in the input's order, as Parquet or CSV."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from itertools import count, islice
from pathlib import Path
from types import NoneType
from typing import Any, BinaryIO, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from tprank.batch_job.files import replacement, writing
from tprank.batch_job.output import OutputFile, choices_of
from tprank.batch_job.readers.cells import cell_text
from tprank.batch_job.readers.parquet import ParquetTable, python_cells
from tprank.batch_job.readers.table import Table
from tprank.batch_job.row_requests import RequestBuilder
from tprank.batch_job.source import InputRows
from tprank.errors import TprankError, UsageError
from tprank.openai_api.responses import Json
from tprank.protocol.requests import quote
from tprank.protocol.schemas import properties_of
from tprank.terminal import say

T = TypeVar("T")

_CHUNK_ROWS, _CHUNK_BYTES = 2048, 2**22  # the bytes are those of the output's lines
_ROW_GROUP_BYTES = 2**24
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_SIGNED_NUMBER = re.compile(r"\s*[+-][0-9.,]+([eE][+-]?[0-9]+)?%?\s*")
_SAMPLES = {"integer": 0, "number": 0.0, "boolean": False, "string": ""}
_SCALARS = {
    frozenset({bool}): pa.bool_(),
    frozenset({int}): pa.int64(),
    frozenset({float}): pa.float64(),
    frozenset({int, float}): pa.float64(),
    frozenset({date}): pa.date32(),
    frozenset({datetime}): pa.timestamp("us"),
    frozenset({date, datetime}): pa.timestamp("us"),  # a workbook has a date for a time that falls on midnight
    frozenset({time}): pa.time64("us"),
    frozenset({timedelta}): pa.duration("us"),
}
_MISFITS = (pa.ArrowException, OverflowError, UnicodeError, RecursionError)


def check_path(path: Path, input_path: Path, output_path: Path) -> None:
    """Refuse, before any row is sent, a table that could not be written at the end, or would harm the job's files."""
    if path.suffix.lower() not in _WRITERS:
        raise UsageError(f"the file's name should end in {' or '.join(_WRITERS)}", "table")
    real = Path(os.path.realpath(path))
    for name, other in {"IN": input_path, "OUT": output_path}.items():
        if real.is_relative_to(os.path.realpath(other)):
            raise UsageError(
                f"the table {'is inside' if other.is_dir() else 'is the same file as'} {name}; choose another", "table"
            )
    with writing(path):
        if real.exists() and not real.is_file():
            raise UsageError(f"{path} is not a regular file", "table")
    if not (real.parent.is_dir() and os.access(real.parent, os.W_OK | os.X_OK)):
        raise UsageError(f"there is no folder {real.parent} that you can write in", "table")


def write_table(
    path: Path, source: InputRows, output: OutputFile, builder: RequestBuilder, pulse: Callable[[], None]
) -> None:
    """Write a finished job's table, whole or not at all. `pulse` is called for each chunk, and may raise to give up."""
    rows = max(1, min(_CHUNK_ROWS, _CHUNK_BYTES * source.rows // output.path.stat().st_size))
    given, batches = _input_batches(source.table, rows, path.suffix.lower() == ".csv", pulse)
    results = _result_columns(builder, source.fields, output)
    names = _result_names([column.name for column in results], given.names)
    schema = pa.schema([*given, *zip(names, (column.type for column in results), strict=True)], given.metadata)

    def joined() -> Iterator[Any]:
        lines = output.records()
        for arrays, length in batches:
            records = list(islice(lines, length))
            added = [_to_array(list(map(column.value, records)), column.type) for column in results]
            yield pa.record_batch([*arrays, *added], schema=schema)
            pulse()

    with writing(path):
        try:
            with replacement(path.resolve(), output.privacy) as file:
                _WRITERS[path.suffix.lower()](file, schema, joined())
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise TprankError(f"can't write {path}: {error}") from None
        file.close()
    say(f"tprank: wrote {path}: {source.rows:,} rows, with the new columns {', '.join(map(quote, names))}")


def _input_batches(
    table: Table, rows: int, as_text: bool, pulse: Callable[[], None]
) -> tuple[Any, Iterator[tuple[list[Any], int]]]:
    """The input's schema, and its columns and their length a chunk at a time. Only Parquet states its types."""
    if isinstance(table, ParquetTable):
        return table.schema, ((batch.columns, batch.num_rows) for batch in table.batches(table.columns, rows))

    def columns() -> Iterator[tuple[list[Any], int]]:
        for chunk in _chunks(table.records(range(len(table.columns))), rows):
            yield list(zip(*(cells for _, cells, _ in chunk), strict=True)), len(chunk)

    inferences = [_TypeInference() for _ in table.columns]
    for chunk, _ in () if as_text else columns():
        for inference, values in zip(inferences, chunk, strict=True):
            inference.observe(values)
        pulse()
    types = [inference.type for inference in inferences]
    schema = pa.schema(zip(_input_names(table.columns), types, strict=True))
    return schema, ((list(map(_to_array, chunk, types)), length) for chunk, length in columns())


def _input_names(titles: list[str]) -> list[str]:
    """A name for each of the input's columns. One without a title, or with an earlier one's, is numbered."""
    names: dict[str, None] = {}
    given = set(titles)
    for column, title in enumerate(map(_valid_text, titles), 1):
        spare = (f"{title or 'column'} {number}" for number in count(column))
        is_own = title and title not in names
        names[title if is_own else next(name for name in spare if name not in names and name not in given)] = None
    return list(names)


def _result_names(wanted: list[str], given: list[str]) -> list[str]:
    """The results' names, with a prefix where the input has them. Case doesn't tell columns apart in SQL."""
    taken, names = {name.casefold() for name in given}, []
    for name in wanted:
        while name.casefold() in taken:
            name = f"tprank_{name}"
        taken.add(name.casefold())
        names.append(name)
    return names


def _write_parquet(file: BinaryIO, schema: Any, batches: Iterator[Any]) -> None:
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        group, size = [], 0
        for batch in batches:
            group.append(batch)
            if (size := size + batch.nbytes) >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _write_csv(file: BinaryIO, schema: Any, batches: Iterator[Any]) -> None:
    text = io.TextIOWrapper(file, "utf-8-sig", newline="")  # without the mark, Excel takes it for a code page
    writer = csv.writer(text)
    writer.writerow(map(_spreadsheet_text, schema.names))
    for batch in batches:
        writer.writerows(zip(*(map(_spreadsheet_text, python_cells(column)) for column in batch.columns), strict=True))
    text.detach()


def _spreadsheet_text(cell: Any) -> str:
    """A cell's text, behind an apostrophe if a spreadsheet would otherwise run it."""
    text = cell_text(cell)
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED_NUMBER.fullmatch(text) else text


class _ResultColumn(NamedTuple):
    name: str
    type: Any
    value: Callable[[Json], Any]  # of an output line


def _chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    items = iter(items)
    while chunk := list(islice(items, size)):
        yield chunk


def _result_columns(builder: RequestBuilder, row_fields: set[str], output: OutputFile) -> list[_ResultColumn]:
    """The task's columns, and `error`. `row_fields` has the parameters that some row gives."""
    if builder.task == "generate":
        columns = _generated(builder, row_fields | builder.flags.keys(), output)
    elif builder.task == "embed":
        columns = [_copied("embedding", pa.list_(pa.float32()))]
    elif builder.task == "score":
        columns = [_copied("total", pa.float64()), _copied("logprobs", pa.list_(pa.float64()))]
    else:
        labels = builder.flags.get("labels") or next((one["scores"] for one in output.records() if "scores" in one), ())
        columns = [_copied("label", pa.string()), *map(_score, labels)]
    return [*columns, _ResultColumn("error", pa.string(), _error)]


def _copied(name: str, kind: Any) -> _ResultColumn:
    return _ResultColumn(name, kind, lambda record: record.get(name))


def _score(label: str) -> _ResultColumn:
    return _ResultColumn(f"score_{label}", pa.float64(), lambda record: record.get("scores", {}).get(label))


def _error(record: Json) -> str | None:
    if not (error := record.get("error")):
        return None
    return f"{error['field']}: {error['message']}" if error.get("field") else str(error["message"])


def _first_choice(record: Json) -> Json:
    return next(iter(choices_of(record)), {})


def _generated(builder: RequestBuilder, asked: set[str], output: OutputFile) -> list[_ResultColumn]:
    columns = _answer_fields(builder.flags.get("json_schema", {}), output)
    columns.append(_ResultColumn("text", pa.string(), lambda record: _first_choice(record).get("text")))
    has_openai_lines = "body" in asked
    if not has_openai_lines and any(record.get("reasoning") for record in output.records()):
        columns += [_copied("content", pa.string()), _copied("reasoning", pa.string())]
    if "n" in asked or has_openai_lines:
        texts = pa.list_(pa.string())
        columns.append(
            _ResultColumn("choices", texts, lambda record: [one["text"] for one in choices_of(record)] or None)
        )
    if "logprobs" in asked and not has_openai_lines:
        columns.append(_copied("logprobs", pa.list_(pa.float64())))
    return [
        *columns,
        _ResultColumn("finish_reason", pa.string(), lambda record: _first_choice(record).get("finish_reason")),
    ]


def _answer_fields(schema: Json, output: OutputFile) -> list[_ResultColumn]:
    """A column for each of the schema's top-level fields, of a type that holds what the model wrote there."""
    inferences: dict[str, _TypeInference] = {}
    for name, inner in properties_of(schema, schema, set()):
        declared = inner.get("type") if isinstance(inner, dict) else None
        kinds = declared if isinstance(declared, list) else [declared]
        inferences.setdefault(name, _TypeInference()).observe([_SAMPLES.get(str(kind)) for kind in kinds])
    for answers in _chunks(map(_answer, output.records() if inferences else ()), 1024):
        for name, inference in inferences.items():
            inference.observe([answer.get(name) for answer in answers])

    def column(name: str) -> _ResultColumn:
        return _ResultColumn(name, inferences[name].type, lambda record: _answer(record).get(name))

    return list(map(column, inferences))


def _answer(record: Json) -> Json:
    """The JSON object that the model wrote; an empty one if the row failed or was cut short."""
    if "answer" not in record:  # each of the row's columns asks
        try:
            answer = json.loads(_first_choice(record).get("text") or "")
        except (ValueError, RecursionError):
            answer = None
        record["answer"] = answer if isinstance(answer, dict) else {}
    found: Json = record["answer"]
    return found


class _TypeInference:
    """Finds the one Arrow type that holds all of a column's values, or else text. They come a chunk at a time."""

    def __init__(self) -> None:
        self._kinds: set[type] = set()
        self._largest = 0  # of the whole numbers
        self._nested = pa.null()  # None once lists or maps have been seen that no one type holds

    def observe(self, values: Sequence[Any]) -> None:
        kinds = set(map(type, values)) - {NoneType}
        self._kinds |= kinds
        if int in kinds:
            self._largest = max(self._largest, *(abs(value) for value in values if type(value) is int))
        if kinds and kinds <= {list, dict} and self._nested is not None:
            try:
                array = pa.array(values)
                schemas = [pa.schema({"value": each}) for each in (self._nested, array.type)]
                self._nested = pa.unify_schemas(schemas, promote_options="permissive").types[0]
                if "double" in str(array.type) and _truths(array.to_pylist()) != _truths(values):
                    self._nested = None  # Arrow makes a truth value among floats a number
            except _MISFITS:
                self._nested = None

    @property
    def type(self) -> Any:
        if self._kinds in ({list}, {dict}):
            is_writable = self._nested is not None and "struct<>" not in str(self._nested)  # Parquet has no such type
            return self._nested if is_writable else pa.string()
        if self._largest >= (2**53 if float in self._kinds else 2**63):
            return pa.string()
        return _SCALARS.get(frozenset(self._kinds), pa.string())


def _truths(value: Any) -> int:
    if isinstance(value, dict | list | tuple):
        return sum(map(_truths, value.values() if isinstance(value, dict) else value))
    return int(isinstance(value, bool))


def _to_array(values: Sequence[Any], kind: Any) -> Any:
    """An Arrow array of a type that `_TypeInference` found, or that the values are known to have."""
    if kind == pa.string():
        if set(map(type, values)) <= {str, NoneType}:
            with suppress(UnicodeError):
                return pa.array(values, kind)
        return pa.array([None if value is None else _valid_text(cell_text(value)) for value in values], kind)
    if pa.types.is_timestamp(kind):
        values = [datetime.combine(value, time()) if type(value) is date else value for value in values]
    return pa.array(values, kind)


def _valid_text(text: str) -> str:
    """The text with `?` for each lone surrogate, which stands for what could not be decoded."""
    return text if text.isascii() else text.encode(errors="replace").decode()


_WRITERS = {".parquet": _write_parquet, ".csv": _write_csv}
