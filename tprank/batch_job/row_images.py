"""The image files that a row names. Their paths start from the folder that holds the input."""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tprank.batch_job.rows import Kind, Row
from tprank.client import images

_NOT_A_PATH = re.compile(r"data:|[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_DIGITS = 16


def located(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The request's `images` and `messages`, where it has them, with paths that start from `folder`."""
    return _with_paths(fields, lambda path: _from_folder(folder, path))


def files(row: Row, folder: Path) -> list[Path]:
    """The row's image files."""
    if row.kind is Kind.PLAIN and "images" not in row.fields:
        return []
    fields = row.fields.get("body") if row.kind is Kind.OPENAI else row.fields
    paths: list[str] = []
    _with_paths(fields if isinstance(fields, dict) else {}, paths.append)
    return [_from_folder(folder, path) for path in paths]


def files_digest(row: Row, folder: Path) -> str | None:
    """A digest of what the row's image files hold now. None if it names none, or one can't be read."""
    try:
        digests = [hashlib.sha256(images.read(path)).digest() for path in files(row, folder)]
    except ValueError:
        return None
    return hashlib.sha256(b"".join(digests)).hexdigest()[:_DIGITS] if digests else None


def _from_folder(folder: Path, path: str) -> Path:
    return Path.home() / path[2:].lstrip("/") if path.startswith("~/") else folder / path


def _with_paths(fields: dict[str, Any], change: Callable[[str], Any]) -> dict[str, Any]:
    """The request's `images` and `messages`, with `change` applied to each path in them."""

    def source(given: Any) -> Any:
        return change(given) if isinstance(given, str) and not _NOT_A_PATH.match(given) else given

    def item(given: Any) -> Any:
        match given:
            case {"type": "image"}:
                return given | {key: source(given[key]) for key in ("image", "url", "path") if key in given}
            case {"role": _, "content": list(parts)}:
                return given | {"content": list(map(item, parts))}
        return given

    changed = {}
    if (sources := fields.get("images")) is not None:
        changed["images"] = list(map(source, sources if isinstance(sources, list) else [sources]))
    if isinstance(fields.get("messages"), list):
        changed["messages"] = list(map(item, fields["messages"]))
    return changed
