"""A Parquet file, or a folder of them, as one table that is read a few pages at a time."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count, repeat
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from tprank.batch_job.readers.layout import InputLayout
from tprank.batch_job.readers.table import (
    PARQUET_SUFFIXES,
    Record,
    Table,
    changed,
    check_unpacked,
    files_in,
    notes_on_subfolders,
)
from tprank.errors import TprankError
from tprank.terminal import counted

_BATCH_ROWS, _BATCH_BYTES = 2048, 2**23
_SAMPLE_ROWS = 16
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ParquetTable(Table):
    """The rows of the files, in their paths' natural order. A subfolder named `key=value` adds the column `key`."""

    format_name = "Parquet"

    def __init__(self, path: Path, layout: InputLayout) -> None:
        self._path = path
        self._versions: dict[Path, tuple[int, int]] = {}
        files = _files(path) if path.is_dir() else [path]
        schemas = [self._survey(file) for file in files]
        try:
            schema = schemas[0] if len(files) == 1 else pa.unify_schemas(schemas, promote_options="permissive")
        except pa.ArrowException as error:
            raise TprankError(f"the files in {path} don't make one table: {error}") from None
        self._partitions = _partitions(path, files, schema.names)
        in_all = set.intersection(*(set(each.names) for each in schemas))
        fields = [field if field.name in in_all else field.with_nullable(True) for field in schema]
        self.schema = pa.schema([*fields, *self._partitions.schema], schema.metadata)
        self.columns: list[str] = self.schema.names
        for name, times in Counter(self.columns).items():
            if times > 1:
                raise TprankError(f"{path}: two columns are named {name!r}; rename one")
        layout.check_header(str(path), self.columns)

    def notes(self) -> Iterator[str]:
        if self._path.is_dir():
            yield f"they come from {counted(len(self._versions), 'Parquet file')}"
            yield from notes_on_subfolders(self._path)

    def records(self, columns: Sequence[int]) -> Iterator[Record]:
        names, line = [self.columns[column] for column in columns], 1
        for batch in self.batches(list(dict.fromkeys(names)), _BATCH_ROWS):
            with _reading(self._path):
                cells = [python_cells(batch[name]) for name in names]
            yield from zip(count(line), zip(*cells, strict=True), repeat(None))
            line += batch.num_rows

    def batches(self, names: list[str], most_rows: int) -> Iterator[Any]:
        """These columns of every row, as Arrow's record batches."""
        schema = pa.schema(map(self.schema.field, names))
        for index, path in enumerate(self._versions):
            with self._open(path) as file:
                present = set(file.schema_arrow.names)
                own = [name for name in names if name in present]
                for group in range(file.num_row_groups):
                    about = file.metadata.row_group(group)
                    # The stated size counts a repeated value once.
                    sampled = next(file.iter_batches(_SAMPLE_ROWS, [group], own, use_threads=False), None)
                    row_bytes = max(
                        about.total_byte_size // max(about.num_rows, 1),
                        sampled.nbytes // _SAMPLE_ROWS if sampled else 0,
                        1,
                    )
                    fitting = _BATCH_BYTES // row_bytes
                    for batch in file.iter_batches(max(1, min(most_rows, fitting)), [group], own, use_threads=False):
                        self._require_unchanged(path)
                        arrays = [
                            batch[each.name].cast(each.type)
                            if each.name in present
                            else self._absent(batch, each, index)
                            for each in schema
                        ]
                        yield pa.record_batch(arrays, schema=schema)

    def _absent(self, batch: Any, column: Any, file_index: int) -> Any:
        """A column that a batch's file lacks: its folder's value, or else nulls."""
        if column.name in self._partitions.column_names:
            return pa.repeat(self._partitions[column.name][file_index], batch.num_rows)
        return pa.nulls(batch.num_rows, column.type)

    def _survey(self, path: Path) -> Any:
        """A file's schema, once its size has passed."""
        with self._open(path) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            check_unpacked(path, path.stat().st_size, sum(group.total_byte_size for group in groups))
            return file.schema_arrow

    @contextlib.contextmanager
    def _open(self, path: Path) -> Iterator[Any]:
        # With a buffer, pyarrow reads pages as they are needed; without, a row group's whole column.
        options = {"buffer_size": 2**16, "pre_buffer": False, "page_checksum_verification": True}
        with _reading(path), pa.OSFile(str(path)) as data, pq.ParquetFile(data, **options) as file:
            self._require_unchanged(path)
            yield file

    def _require_unchanged(self, path: Path) -> None:
        status = path.stat()
        version = status.st_size, status.st_mtime_ns
        if self._versions.setdefault(path, version) != version:
            raise changed(path)


def python_cells(column: Any) -> list[Any]:
    """An Arrow array's values in Python's types."""
    if pa.types.is_float32(column.type):  # by its shortest spelling, or 0.1 would be 0.10000000149011612
        column = column.cast(pa.string()).cast(pa.float64())
    elif getattr(column.type, "unit", None) == "ns":  # which Python's times can't hold
        coarser = pa.time64("us") if pa.types.is_time(column.type) else pa.duration("us")
        is_stamp = pa.types.is_timestamp(column.type)
        column = column.cast(pa.timestamp("us", column.type.tz) if is_stamp else coarser, safe=False)
    cells: list[Any] = column.to_pylist(maps_as_pydicts="lossy" if pa.types.is_nested(column.type) else None)
    return cells


def _files(folder: Path) -> list[Path]:
    if (folder / "_delta_log").exists():
        raise TprankError(f"{folder} is a Delta table, whose files may hold deleted rows; export it as Parquet")
    files = [
        path
        for path in files_in(folder)
        if path.suffix.lower() in PARQUET_SUFFIXES
        if not any(part.startswith("_") for part in path.relative_to(folder).parts)  # a writer's own files
    ]
    if not files:
        raise TprankError(f"{folder} is a folder, and has no .parquet file; join parts in CSV or JSON with cat")
    return files


def _partitions(folder: Path, files: list[Path], taken: list[str]) -> Any:
    """An Arrow table of the values that each file's subfolders name, a row a file."""
    parts = ([part.partition("=") for part in file.relative_to(folder).parts[:-1]] for file in files)
    found = [{unquote(key): unquote(value) for key, mark, value in each if mark} for each in parts]
    columns = {}
    for name in {name: None for values in found for name in values if name not in taken}:
        texts = [None if values.get(name) == _NO_PARTITION else values.get(name) for values in found]
        is_whole = all(text is None or re.fullmatch("0|-?[1-9][0-9]{0,17}", text) for text in texts)
        columns[name] = pa.array(texts, pa.string()).cast(pa.int64() if is_whole else pa.string())
    return pa.table(columns)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise TprankError(f"can't read {path} as Parquet: {str(error)[:300]}") from None
