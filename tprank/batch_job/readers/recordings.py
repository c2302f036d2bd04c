"""Recordings as rows: the files in a folder, or those that a table's column names."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tprank.batch_job.readers.cells import NoValue, cell_id, cell_text, find_column
from tprank.batch_job.readers.layout import InputLayout, listed
from tprank.batch_job.readers.table import PARQUET_SUFFIXES, Record, Table, files_in, notes_on_subfolders
from tprank.batch_job.rows import Kind, Row
from tprank.errors import InvalidRequest, TprankError

_SUFFIXES = (
    *(".wav", ".mp3", ".m4a", ".flac", ".ogg", ".oga", ".opus", ".aac", ".aif", ".aiff", ".wma", ".amr", ".caf"),
    *(".au", ".w64", ".mka", ".m4b", ".mpga", ".webm", ".mp4", ".m4v", ".mov", ".mkv", ".avi", ".wmv", ".3gp"),
)
_UNDECODED = re.compile(r"[\udc80-\udcff]")  # how Python gives a byte of a file's name that it can't decode


def is_folder_of_recordings(path: Path) -> bool:
    """Whether this is a folder that could be nothing else."""
    suffixes = {file.suffix.lower() for file in files_in(path)} if path.is_dir() else set()
    return suffixes.isdisjoint(PARQUET_SUFFIXES) and not suffixes.isdisjoint(_SUFFIXES)


def is_recording(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


class RecordingFolder(Table):
    """The recordings in a folder and below it. The one column has each one's path from the folder, and is its id."""

    format_name = "recordings"

    def __init__(self, path: Path) -> None:
        self._path, self.columns = path, ["file"]
        files = [file.relative_to(path) for file in files_in(path)]
        self._names = [str(file) for file in files if is_recording(file)]
        self._others = [str(file) for file in files if not is_recording(file)]
        if not self._names:
            raise TprankError(f"{path} has no recording: no file's name there ends in {', '.join(_SUFFIXES[:5])}, ...")

    def records(self, columns: Sequence[int]) -> Iterator[Record]:
        return ((number, [name] * len(columns), None) for number, name in enumerate(self._names, 1))

    def notes(self) -> Iterator[str]:
        if self._others:
            yield f"files that aren't named like recordings are left out; {listed(self._others)}"
        yield from notes_on_subfolders(self._path)


class AudioRows:
    """Rows that each have a recording. The other columns are data."""

    def __init__(self, table: Table, layout: InputLayout) -> None:
        self._is_folder = isinstance(table, RecordingFolder)
        names = ["file", "file"] if self._is_folder else [layout.audio_column or "", layout.id_column or "id"]
        self.columns = [column for name in names if (column := find_column(name, table.columns)) is not None]

    def row(self, number: int, line: int, cells: Sequence[Any]) -> Row:
        row = Row(number, line, Kind.PLAIN)
        try:
            if self._is_folder and _UNDECODED.search(cells[0]):
                raise InvalidRequest(f"the file's name isn't in UTF-8; rename {cells[0]!r}", "audio")
            row.given_id = cell_id(cells[1]) if cells[1:] else None
            row.fields = {"audio": cells[0] if self._is_folder else _recording(cells[0])}
        except InvalidRequest as fault:
            row.fault = fault
        return row

    def notes(self) -> Iterator[str]:
        yield from ()


def _recording(cell: Any) -> str | bytes:
    """The path in a cell, or a file's content."""
    match cell:
        case {"bytes": bytes() | None as content, "path": str() | None as path}:  # a Hugging Face dataset's Audio
            return _recording(content or path)
        case bytes() if cell:
            return cell
        case NoValue():
            raise InvalidRequest(f"the cell holds {cell.cause}", "audio")
        case list() | dict():
            raise InvalidRequest("the cell should be one recording's path or content", "audio")
    path = cell_text(cell).strip()
    if len(path) > 1 and path[0] == path[-1] == '"':  # as Windows copies a path
        path = path[1:-1]
    if not path:
        raise InvalidRequest("the cell is empty", "audio")
    return path
