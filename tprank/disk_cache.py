"""Where a start keeps what transformers made of a model's files, so that the next start needs less of transformers.

An entry is named by a digest of all that it was made from, so a changed model or library gets a new one. It also holds
a digest of its own files, so a damaged entry is made again. Any may be deleted at any time.
"""

import contextlib
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from importlib import metadata
from itertools import chain
from pathlib import Path

_SEAL = "sha256"


def entry(kind: str, libraries: Iterable[str], contents: Iterable[bytes]) -> Path | None:
    """The folder for what these libraries make of these contents. It may not exist yet. None if there is no cache."""
    try:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tprank")
        root = Path(os.environ.get("TPRANK_CACHE_DIR") or default).expanduser()
        digest = _digest(chain([" ".join(map(metadata.version, libraries)).encode()], contents))
    except (OSError, RuntimeError, metadata.PackageNotFoundError):  # RuntimeError: the account has no home folder
        return None
    return root / f"{kind}-{digest[:32]}"


def contents_of(folder: Path, paths: list[Path]) -> Iterator[bytes]:
    """The names of these files within the folder, and then the bytes of one after another."""
    yield repr([str(path.relative_to(folder)) for path in paths]).encode()
    yield from map(Path.read_bytes, paths)


def is_intact(folder: Path) -> bool:
    """Whether the entry exists, with the files that were stored."""
    try:
        return (folder / _SEAL).read_bytes() == _digest_of_files(folder)
    except OSError:
        return False


def store(folder: Path, fill: Callable[[Path], object]) -> None:
    """Make an entry, unless it is intact. A cache that can't be written only makes starts slower."""
    if is_intact(folder):
        return
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, folder.name)
            draft.mkdir()
            fill(draft)
            (draft / _SEAL).write_bytes(_digest_of_files(draft))
            draft.rename(folder)


def _digest_of_files(folder: Path) -> bytes:
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and path.name != _SEAL)
    return _digest(contents_of(folder, paths)).encode()


def _digest(contents: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(content).digest() for content in contents)).hexdigest()
