"""The output file, which is also the record of what is done. Whenever the process dies, it can be resumed."""

import contextlib
import errno
import fcntl
import json
import os
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tprank.batch_job.lines import FORMAT, START, Line, NewerFormat
from tprank.errors import TprankError
from tprank.terminal import say

_SYNC_SECONDS = 5.0


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TprankError(f"can't write {path}: {error.strerror}") from None


@contextlib.contextmanager
def replacement(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, whole or not at all. It is left open."""
    draft = path.with_name(f".{path.name}.tprank-draft")
    draft.unlink(missing_ok=True)  # a killed run's
    file = draft.open("xb+")
    try:
        yield file
        file.flush()
        os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            file.close()
        draft.unlink(missing_ok=True)
        raise


class Output:
    """Opening it changes nothing that is in it, and keeps other runs out until it is closed or the process ends."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._whole = 0  # bytes, up to the end of the last whole line
        self._synced = time.monotonic()
        with writing(path):
            self._file = self._open()

    def _open(self) -> BinaryIO:
        if self.path.exists() and not self.path.is_file():
            raise TprankError(f"{self.path} is not a regular file; a job that can resume has to read its output back")
        while True:
            file = self.path.open("ab+")
            try:
                locked = _lock(file)
            except BlockingIOError:
                file.close()
                raise TprankError(
                    f"another run is writing {self.path}; wait for it to end, or give this one an output of its own"
                ) from None
            if os.path.samestat(os.fstat(file.fileno()), self.path.stat()):
                if not locked:
                    say(f"tprank: warning: {self.path} can't be locked here; don't start a second run on it")
                return file
            file.close()  # the run that held the lock has replaced the file

    def read(self, begun: bool) -> Iterator[tuple[int, Line]]:
        """The whole lines, with their numbers. `begun` says that a run has been here, and may have torn its first."""
        self._file.seek(0)
        self._whole, is_ours = 0, False
        for number, data in enumerate(self._file, 1):
            try:
                line = Line.parse(data)
            except NewerFormat as newer:
                raise TprankError(
                    f"{self.path} has format {newer}, not {FORMAT}; upgrade tprank to resume it"
                ) from None
            if not data.endswith(b"\n") and (line or ((begun or is_ours) and _is_torn(data))):
                return
            if line:
                is_ours = True
                yield number, line
            elif not is_ours:
                raise TprankError(f"{self.path} exists and is not the output of tprank batch; choose another name")
            elif data.strip():
                raise TprankError(
                    f"{self.path}, line {number}: tprank batch didn't write this, or it is damaged; "
                    "delete the line to resume, or choose another name"
                )
            self._whole += len(data)

    def drop_torn_line(self) -> None:
        """Call it after a complete `read`."""
        with writing(self.path):
            if self._whole < os.fstat(self._file.fileno()).st_size:
                self._file.truncate(self._whole)

    def rewrite(self, lines: Iterable[bytes]) -> None:
        with writing(self.path):
            with replacement(self.path.resolve()) as file:
                _lock(file)
                os.fchmod(file.fileno(), stat.S_IMODE(os.fstat(self._file.fileno()).st_mode))
                file.writelines(lines)
            self._file.close()
            self._file = file

    def append(self, data: bytes) -> None:
        with writing(self.path):
            while data:  # unbuffered, so that a killed process loses no line that it has counted
                data = data[os.write(self._file.fileno(), data) :]
        if time.monotonic() - self._synced > _SYNC_SECONDS:
            self.sync()

    def sync(self) -> None:
        with writing(self.path):
            os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def close(self) -> None:
        self._file.close()


def _lock(file: BinaryIO) -> bool:
    """False on a file system without locks, such as Lustre mounted with noflock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise
        return False
    return True


def _is_torn(data: bytes) -> bool:
    """Whether this is the start of a line of ours. After a power cut, zeros may stand for its rest."""
    data = data.rstrip(b"\0")
    try:
        json.loads(data)
    except (ValueError, RecursionError):
        return START.startswith(data[: len(START)])
    return False
