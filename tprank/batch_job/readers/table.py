"""What every reader gives, and the file that it reads from."""

import os
import re
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from tprank.batch_job.readers.layout import listed
from tprank.errors import InvalidRequest, TprankError

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")

_UNPACKED_BYTES, _UNPACKED_RATIO = 2**28, 500

Record = tuple[int, Sequence[Any], InvalidRequest | None]
"""A table's row: its line, its cells, and why they can't be trusted, if they can't. A cell that it lacks is None."""


class Table(ABC):
    """An input as named columns. A column without a title has an empty name, and two may have the same."""

    format_name: str
    columns: list[str]

    @abstractmethod
    def records(self, columns: Sequence[int]) -> Iterator[Record]:
        """Every row, with the cells of these columns."""

    def notes(self) -> Iterator[str]:
        """Notes on what a user could expect to be read otherwise."""
        yield from ()


class InputFile:
    """A file that can be read many times over, and notices if it changes meanwhile."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise TprankError(f"{path} is not a regular file; a job that can resume has to read its input again")
            self._file = path.open("rb")
        except OSError as error:
            raise TprankError(f"can't read {path}: {error.strerror}") from None
        self._version = self._current_version()
        self.size = self._version[0]
        self.head = os.pread(self._file.fileno(), 16, 0)

    def from_start(self) -> BinaryIO:
        """A reader for one pass. Passes share the position, so only the newest may go on."""
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        return open(self._file.fileno(), "rb", closefd=False)

    def require_unchanged(self) -> None:
        if self._current_version() != self._version:
            raise changed(self.path)

    def close(self) -> None:
        self._file.close()

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns


def files_in(folder: Path) -> list[Path]:
    """The files in a folder and below it that aren't hidden, in the order of their paths, with 2 before 10."""
    files = (path for path in _entries(folder) if not path.is_dir())
    return sorted(files, key=lambda path: re.sub("[0-9]+", lambda digits: digits[0].zfill(20), str(path)))


def notes_on_subfolders(folder: Path) -> Iterator[str]:
    """Name the subfolders that `files_in` doesn't enter."""
    subfolders = filter(Path.is_dir, _entries(folder))
    closed = [path for path in subfolders if path.is_symlink() or not os.access(path, os.R_OK)]
    if names := [str(path.relative_to(folder)) for path in closed]:
        yield f"subfolders that are links, or that you can't read, are left out; {listed(names)}"


def _entries(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.rglob("*") if not any(part.startswith(".") for part in path.relative_to(folder).parts)
    )


def changed(path: Path) -> TprankError:
    return TprankError(f"{path} changed while it was being read; run the command again")


def check_unpacked(path: Path, packed: int, unpacked: int) -> None:
    """Refuse a small file that would take hours, or all memory, to read."""
    if unpacked > max(_UNPACKED_BYTES, _UNPACKED_RATIO * packed):
        raise TprankError(
            f"{path} unpacks to more than {_UNPACKED_BYTES // 2**20} MiB and {_UNPACKED_RATIO} times its size, "
            "which is the limit; if that is right, save it without compression"
        )
