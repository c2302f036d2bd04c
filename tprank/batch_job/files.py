"""Writing a job's files: for no more readers than its input has, whole or not at all, and with a message on failure."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal

from tprank.errors import TprankError


class Privacy:
    """Who may read a job's files: only those who may read all of its inputs, since they hold what the inputs hold."""

    def __init__(self, inputs: Iterable[Path]) -> None:
        files = {Path(os.path.realpath(path)) for given in inputs for path in (given, *given.rglob("*"))}
        folders = {folder for path in files for folder in path.parents}
        self._barriers: dict[Path, int | None] = {}  # what keeps others from the inputs, and the group that it admits
        for paths, others, group in ((files, stat.S_IROTH, stat.S_IRGRP), (folders, stat.S_IXOTH, stat.S_IXGRP)):
            for path in filter(Path.exists, paths):
                status = path.stat()
                if not status.st_mode & others:
                    self._barriers[path] = status.st_gid if status.st_mode & group else None

    def create(self, path: Path, mode: Literal["ab+", "xb+"]) -> BinaryIO:
        """Open a file. If it is new, it has the umask's permissions, without those that the inputs withhold."""
        folder = path.resolve().parent.stat()
        allowed = self._allowed(path, folder.st_gid if folder.st_mode & stat.S_ISGID else os.getegid())
        return open(path, mode, opener=lambda name, flags: os.open(name, flags, allowed & 0o666))

    def restrict(self, path: Path, file: BinaryIO, like: os.stat_result | None = None) -> None:
        """Take from an open file the permissions that the inputs withhold, or give it those of `like` without them."""
        status = os.fstat(file.fileno())
        mode = stat.S_IMODE((like or status).st_mode) & self._allowed(path, status.st_gid)
        if mode != stat.S_IMODE(status.st_mode):
            os.fchmod(file.fileno(), mode)

    def _allowed(self, path: Path, group: int) -> int:
        """The permissions that a file of this group may have. A folder that also holds it already does its part."""
        real = path.resolve()
        admitted = {gid for barrier, gid in self._barriers.items() if barrier not in real.parents}
        if not admitted:
            return 0o7777
        return 0o770 if admitted == {group} else 0o700


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TprankError(f"can't write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def replacement(path: Path, privacy: Privacy) -> Iterator[BinaryIO]:
    """A new file that replaces `path`, whole or not at all. It keeps what `privacy` allows of the mode, and is open."""
    draft = path.with_name(f".{path.name}.tprank-draft")
    draft.unlink(missing_ok=True)  # a killed run's
    file = privacy.create(draft, "xb+")
    try:
        privacy.restrict(draft, file, like=path.stat() if path.exists() else None)
        yield file
        file.flush()
        os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            file.close()
        draft.unlink(missing_ok=True)
        raise
