"""Writing a job's files: for no more readers than its input has, whole or not at all, and with a message on failure."""

import contextlib
import os
import stat
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Literal

from tprank.errors import TprankError

_ACL, _DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"


class Privacy:
    """Who may read a job's files: only those who may read all of its inputs, since they hold what the inputs hold."""

    def __init__(self, inputs: Iterable[Path]) -> None:
        # What keeps others from the inputs (a folder, or None for a file's own mode), and the group that it admits.
        self._barriers: set[tuple[Path | None, int | None]] = set()
        folders: set[Path] = set()
        for given in inputs:
            for path in map(Path, map(os.path.realpath, (given, *given.rglob("*")))):
                self._add(None, path, stat.S_IROTH)
                folders.add(path.parent)
        for folder in folders.union(*(folder.parents for folder in folders)):
            self._add(folder, folder, stat.S_IXOTH)

    def create(self, path: Path, mode: Literal["ab+", "xb+"]) -> BinaryIO:
        """Open a file. If it is new, it has the umask's permissions, without those that the inputs withhold."""
        folder = path.resolve().parent
        status = folder.stat()
        group = status.st_gid if status.st_mode & stat.S_ISGID else os.getegid()
        allowed = self._allowed(path, group, has_acl=bool(_acl(folder, _DEFAULT_ACL)))
        return open(path, mode, opener=lambda name, flags: os.open(name, flags, allowed & 0o666))

    def restrict(self, path: Path, file: BinaryIO, like: os.stat_result | None = None) -> None:
        """Take from an open file the permissions that the inputs withhold, or give it those of `like` without them."""
        status = os.fstat(file.fileno())
        mode = stat.S_IMODE((like or status).st_mode) & self._allowed(path, status.st_gid, has_acl=bool(_acl(path)))
        if mode != stat.S_IMODE(status.st_mode):
            os.fchmod(file.fileno(), mode)

    def _add(self, barrier: Path | None, path: Path, permission: int) -> None:
        """Note whom a file or a folder denies this permission, which is given as the bit that others have for it."""
        if not path.exists():
            return
        status = path.stat()
        if not all(entry & permission for entry in _acl(path)[:-1]):  # the mode doesn't say who is kept out
            self._barriers.add((barrier, None))
        elif not status.st_mode & permission:
            self._barriers.add((barrier, status.st_gid if status.st_mode >> 3 & permission else None))

    def _allowed(self, path: Path, group: int, has_acl: bool) -> int:
        """The permissions that a file of this group may have. A folder that also holds it already does its part.

        With an ACL, the group's permissions would also be those of the users and groups that it names.
        """
        real = path.resolve()
        admitted = {gid for barrier, gid in self._barriers if barrier not in real.parents}
        if not admitted:
            return 0o7777
        return 0o770 if admitted == {group} and not has_acl else 0o700


def _acl(path: Path, name: str = _ACL) -> list[int]:
    """The permissions of each entry of a POSIX ACL; the last is that for others. Empty if there is no ACL."""
    try:
        return [permissions for _, permissions, _ in struct.iter_unpack("<HHI", os.getxattr(path, name)[4:])]
    except (OSError, AttributeError):  # only Linux has the call
        return []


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
