"""Batch files for the tests."""

import csv
import json
from contextlib import ExitStack, contextmanager
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from tprank.batch_job.readers.layout import InputLayout, Template
from tprank.batch_job.source import open_input


@contextmanager
def opened(path, layout=None, encoding=None, given_format=None):
    """An input as the source of a new job."""
    with ExitStack() as stack:
        yield open_input(stack, Path(path), layout or InputLayout(), encoding, given_format, Path(f"{path}.absent"))


def rows_of(source):
    return list(source.select(lambda _: True))


def read(path, template=None, **options):
    """An input's source and rows. The options are those of its layout."""
    templates = {"prompt": Template(template, "template")} if template else {}
    with opened(path, InputLayout(templates, **options)) as source:
        return source, rows_of(source)


def prompts_of(path, template, **options):
    """Each row's prompt, or its fault's message."""
    return [str(row.fault) if row.fault else row.fields["prompt"] for row in read(path, template, **options)[1]]


def write_parquet(path, columns, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)


def write_workbook(path, merged=(), **sheets):
    """Each sheet is a list of lines. A sheet named `hidden` is so."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, sheet_lines in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for line in sheet_lines:
            sheet.append(line)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(path)


def write_csv(path, table_lines, encoding="utf-8", **options):
    with Path(path).open("w", encoding=encoding, newline="") as file:
        csv.writer(file, **options).writerows(table_lines)


def as_lines(columns):
    """A dict of columns as a header and rows."""
    return [list(columns), *map(list, zip(*columns.values(), strict=True))]


def write_rows(path, rows):
    """A dict becomes a line of JSON; bytes are a line as they are."""
    lines = [row if isinstance(row, bytes) else json.dumps(row).encode() for row in rows]
    Path(path).write_bytes(b"".join(line + b"\n" for line in lines))


def prompts(count, **fields):
    return [{"id": f"q{number}", "prompt": f"story {number}", **fields} for number in range(1, count + 1)]


def records(path):
    return sorted(map(json.loads, Path(path).read_bytes().splitlines()), key=lambda record: record["row"])


def lines(path):
    """An output's bytes, apart from their order."""
    return sorted(Path(path).read_bytes().splitlines(keepends=True))


def count_lines(path):
    return Path(path).read_bytes().count(b"\n") if Path(path).exists() else 0
