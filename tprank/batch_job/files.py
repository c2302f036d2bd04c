"""Writing a file whole or not at all, with a message when that fails."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tprank.errors import TprankError


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TprankError(f"can't write {path}: {error.strerror or error}") from None


@contextlib.contextmanager
def replacement(path: Path) -> Iterator[BinaryIO]:
    """A new file that replaces `path` and keeps its mode, whole or not at all. It is left open."""
    draft = path.with_name(f".{path.name}.tprank-draft")
    draft.unlink(missing_ok=True)  # a killed run's
    file = draft.open("xb+")
    try:
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)
        yield file
        file.flush()
        os.fsync(file.fileno())
        draft.replace(path)
    except BaseException:
        with contextlib.suppress(OSError):
            file.close()
        draft.unlink(missing_ok=True)
        raise
