"""The file of --table: the input's columns beside the results, in the input's order, as Parquet, CSV or a workbook."""

import csv
import io
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice, repeat
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from tprank.batch_job import sheet
from tprank.batch_job.column_types import TypeInference, chunks, to_array, valid_text
from tprank.batch_job.files import replacement, writing
from tprank.batch_job.output import OutputFile
from tprank.batch_job.readers.cells import cell_text
from tprank.batch_job.readers.parquet import ParquetTable, python_cells
from tprank.batch_job.readers.table import Table
from tprank.batch_job.result_columns import ResultColumn, passages, result_columns
from tprank.batch_job.row_requests import RequestBuilder
from tprank.batch_job.rows import Json
from tprank.batch_job.source import InputRows
from tprank.errors import TprankError, UsageError
from tprank.protocol.faults import quote
from tprank.terminal import counted, say

_SUFFIXES = (".parquet", ".csv", ".xlsx")
_CHUNK_ROWS, _CHUNK_BYTES = 2048, 2**22  # the bytes are those of the output's lines
_ROW_GROUP_BYTES = 2**24
_ERROR_MARK = {b"tprank": b"error"}  # a Parquet column's metadata, by which a later job knows this one's errors
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")
_SIGNED_NUMBER = re.compile(r"\s*[+-][0-9.,]+([eE][+-]?[0-9]+)?%?\s*")


def check_path(path: Path, others: dict[str, Path]) -> None:
    """Refuse, before any row is sent, a table that could not be written at the end, or would harm the job's files."""
    if path.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"the file's name should end in one of {', '.join(_SUFFIXES)}", "table")
    real = Path(os.path.realpath(path))
    for name, other in others.items():
        if real.is_relative_to(os.path.realpath(other)):
            raise UsageError(
                f"the table {'is inside' if other.is_dir() else 'is the same file as'} {name}; choose another", "table"
            )
    with writing(path):
        if real.exists() and not real.is_file():
            raise UsageError(f"{path} is not a regular file", "table")
    if not (real.parent.is_dir() and os.access(real.parent, os.W_OK | os.X_OK)):
        raise UsageError(f"there is no folder {real.parent} that you can write in", "table")


def check_fit(path: Path, source: InputRows, builder: RequestBuilder) -> None:
    """Refuse a workbook that can't hold the input, or the results as far as the options tell."""
    if not _is_workbook(path):
        return
    table = source.table
    kept = _kept_columns(table)
    names = list(kept.values())
    added = result_columns(builder, source.fields, lambda: iter(()))
    try:
        sheet.check_size(source.rows, len(names) + len(added))
        sheet.checked_row(names, names, "the header")
        for line, cells, _ in table.records(list(kept)):
            sheet.checked_row(names, cells, f"line {line} of {source.path}")
    except sheet.Misfit as misfit:
        raise UsageError(f"{misfit}; write a .parquet or .csv table", "table") from None


def write_table(
    path: Path,
    source: InputRows,
    output: OutputFile,
    builder: RequestBuilder,
    passage_seconds: float | None,
    pulse: Callable[[], None],
) -> None:
    """Write a finished job's table, whole or not at all. `pulse` is called for each chunk, and may raise to give up."""
    columns = result_columns(builder, source.fields, output.records, has_passages=passage_seconds is not None)
    given = list(_kept_columns(source.table).values())
    names = _result_names([column.name for column in columns], given)
    table = _JoinedTable(source, output, dict(zip(names, columns, strict=True)), passage_seconds, pulse)
    with writing(path):
        try:
            with replacement(path.resolve(), output.privacy) as file:
                if _is_workbook(path):
                    sheet.write(file, path.resolve(), [*given, *names], table.rows())
                elif path.suffix.lower() == ".csv":
                    _write_csv(file, *table.batches(as_text=True))
                else:
                    _write_parquet(file, *table.batches(as_text=False))
        except sheet.Misfit as misfit:
            cure = f"--table {path.with_suffix('.parquet')} or {path.with_suffix('.csv')}"
            if builder.task == "transcribe" and passage_seconds is None:
                cure = f"--passage-seconds 60, for a row a passage, or with {cure}"
            raise TprankError(
                f"can't write {path}: {misfit}. Every answer is in {output.path}, and none will be computed again: "
                f"run the same command with {cure}"
            ) from None
        except (pa.ArrowException, ValueError, OverflowError) as error:
            raise TprankError(f"can't write {path}: {error}") from None
        file.close()
    say(f"tprank: wrote {path}: {counted(table.length, 'row')}, with the new columns {', '.join(map(quote, names))}")


def _is_workbook(path: Path) -> bool:
    return path.suffix.lower() == ".xlsx"


@dataclass
class _JoinedTable:
    """The input's rows beside their results. A row is repeated for each passage of its transcript, if that is asked."""

    source: InputRows
    output: OutputFile
    results: dict[str, ResultColumn]
    passage_seconds: float | None
    pulse: Callable[[], None]
    length: int = 0  # the rows that have been given

    def rows(self) -> Iterator[list[Any]]:
        """The table in Python's values, since in a sheet each cell has a type of its own."""
        table = self.source.table
        for (_, cells, _), parts in zip(table.records(list(_kept_columns(table))), self._parts(), strict=True):
            yield from ([*cells, *(column.value(part) for column in self.results.values())] for part in parts)
            self.pulse()

    def batches(self, as_text: bool) -> tuple[Any, Iterator[Any]]:
        """The table as Arrow's schema and record batches."""
        rows = max(1, min(_CHUNK_ROWS, _CHUNK_BYTES * self.source.rows // self.output.path.stat().st_size))
        given, batches = _input_batches(self.source.table, rows, as_text, self.pulse)
        *results, errors = (pa.field(name, column.type) for name, column in self.results.items())
        schema = pa.schema([*given, *results, errors.with_metadata(_ERROR_MARK)], given.metadata)

        def joined() -> Iterator[Any]:
            every = self._parts()
            for arrays, length in batches:
                indices, parts = zip(
                    *((index, part) for index, own in enumerate(islice(every, length)) for part in own), strict=True
                )
                if len(parts) > length:
                    arrays = [array.take(pa.array(indices)) for array in arrays]
                added = [to_array(list(map(column.value, parts)), column.type) for column in self.results.values()]
                yield pa.record_batch([*arrays, *added], schema=schema)
                self.pulse()

        return schema, joined()

    def _parts(self) -> Iterator[list[Json]]:
        """For each of the input's rows, what the result columns read: its line, or its passages."""
        table = self.source.table
        earlier = _earlier_errors(table)
        errors = repeat(None) if earlier is None else (cell_text(cells[0]) for _, cells, _ in table.records([earlier]))
        for record, error in zip(self.output.records(), errors, strict=False):
            record["earlier_error"] = error
            parts = [record] if self.passage_seconds is None else passages(record, self.passage_seconds)
            self.length += len(parts)
            yield parts


def _input_batches(
    table: Table, rows: int, as_text: bool, pulse: Callable[[], None]
) -> tuple[Any, Iterator[tuple[list[Any], int]]]:
    """The input's schema, and its columns and their length a chunk at a time. Only Parquet states its types."""
    if isinstance(table, ParquetTable):
        kept = list(_kept_columns(table))
        own = pa.schema(map(table.schema.field, kept), table.schema.metadata)
        return own, ((batch.columns, batch.num_rows) for batch in table.batches(own.names, rows))

    def columns() -> Iterator[tuple[list[Any], int]]:
        for chunk in chunks(table.records(range(len(table.columns))), rows):
            yield list(zip(*(cells for _, cells, _ in chunk), strict=True)), len(chunk)

    inferences = [TypeInference() for _ in table.columns]
    for chunk, _ in () if as_text else columns():
        for inference, values in zip(inferences, chunk, strict=True):
            inference.observe(values)
        pulse()
    types = [inference.type for inference in inferences]
    schema = pa.schema(zip(_input_names(table.columns), types, strict=True))
    return schema, ((list(map(to_array, chunk, types)), length) for chunk, length in columns())


def _earlier_errors(table: Table) -> int | None:
    """The place of the column of errors, if the input is an earlier job's table in Parquet."""
    fields = table.schema if isinstance(table, ParquetTable) else ()
    return next((place for place, field in enumerate(fields) if place and field.metadata == _ERROR_MARK), None)


def _kept_columns(table: Table) -> dict[int, str]:
    """The names of the input's columns by their places, but for an earlier job's errors, which join this job's."""
    earlier = _earlier_errors(table)
    return {place: name for place, name in enumerate(_input_names(table.columns)) if place != earlier}


def _input_names(titles: list[str]) -> list[str]:
    """A name for each of the input's columns. One without a title, or with an earlier one's, is numbered."""
    names: dict[str, None] = {}
    given = set(titles)
    for column, title in enumerate(map(valid_text, titles), 1):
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
