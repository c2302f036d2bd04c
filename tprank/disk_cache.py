"""Where a start keeps what transformers made of a model's files, so that the next start needs less of transformers.

An entry is named by a digest of all that it was made from, so none is ever stale. Any may be deleted at any time.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable, Iterable
from importlib import metadata
from pathlib import Path


def entry(kind: str, libraries: Iterable[str], contents: Iterable[bytes]) -> Path | None:
    """The folder for what these libraries make of these contents. It may not exist yet. None if there is no cache."""
    try:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tprank")
        root = Path(os.environ.get("TPRANK_CACHE_DIR") or default).expanduser()
        digest = hashlib.sha256(" ".join(map(metadata.version, libraries)).encode())
        for content in contents:
            digest.update(hashlib.sha256(content).digest())
    except (OSError, RuntimeError, metadata.PackageNotFoundError):  # RuntimeError: the account has no home folder
        return None
    return root / f"{kind}-{digest.hexdigest()[:32]}"


def store(folder: Path, fill: Callable[[Path], object]) -> None:
    """Make an entry, which appears whole or not at all. A cache that can't be written only makes starts slower."""
    with contextlib.suppress(OSError):
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            draft = Path(scratch, folder.name)
            draft.mkdir()
            fill(draft)
            draft.rename(folder)
