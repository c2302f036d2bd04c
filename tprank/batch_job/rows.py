"""The input's rows, the images and recordings that they name, and their answers."""

import hashlib
import json
import os
import re
import stat
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Self
from unicodedata import normalize

from tprank.batch_job import migration
from tprank.client import images
from tprank.client.results import Completion
from tprank.errors import InvalidRequest, TprankError

Json = dict[str, Any]

_SORTED = json.JSONEncoder(sort_keys=True, default=lambda image: {"sha256": hashlib.sha256(image).hexdigest()})

RAW_WITH_SYSTEM = "the prompt is raw text, which can't take --system; give messages instead"
_NOT_A_PATH = re.compile(r"data:|[a-z][a-z0-9+.-]*://", re.IGNORECASE)
_FILES_DIGEST_DIGITS = 16


class Kind(StrEnum):
    PLAIN = "plain"  # from text, a table or a template; its prompt goes through the chat template
    JSON = "json"
    OPENAI = "openai"


@dataclass(slots=True)
class Row:
    """One request of the input. `number` counts rows from 1, whatever lies between them; `line` is where it starts."""

    number: int
    line: int
    kind: Kind
    given_id: str | int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    metadata: Any = None
    fault: InvalidRequest | None = None
    files_digest: str | None = None  # of the files that it names, from when it is sent

    @property
    def id(self) -> str | int:
        return self.number if self.given_id is None else self.given_id

    def canonical(self) -> bytes:
        """What the row says, apart from how the file spells it. Stored digests depend on these bytes."""
        kind, row_id, fields = self.kind, self.given_id, self.fields
        if kind is Kind.PLAIN:
            row_id = None if row_id is None else str(row_id)  # as it would be in a CSV file
            is_bare = len(fields) == 1 and self.metadata is None and self.fault is None
            if is_bare and type(prompt := fields.get("prompt")) is str:
                # A template's row, spelled as below in a third of the time: a resume digests every row again.
                name = self.number if row_id is None else _SORTED.encode(row_id)
                return f'[{self.number}, ["plain", {name}, {{"prompt": {_SORTED.encode(prompt)}}}, null]]'.encode()
        elif kind is Kind.JSON and (earlier := migration.as_openai_row(row_id, fields)):
            kind, (row_id, fields) = Kind.OPENAI, earlier
        content = [kind, self.number if row_id is None else row_id, fields, self.metadata]
        return _SORTED.encode([self.number, None if self.fault else content]).encode()


class Answer(NamedTuple):
    """The fields of a row's output line, or the body of OpenAI's response, and what the progress counts of it."""

    fields: dict[str, Any]
    prompt_tokens: int  # a list's first answer has those of all its texts
    new_tokens: int = 0
    is_cut_short: bool = False

    @classmethod
    def generated(cls, fields: dict[str, Any], prompt_tokens: int, completions: list[Completion]) -> Self:
        reasons = [choice.finish_reason for completion in completions for choice in completion.choices]
        return cls(fields, prompt_tokens, sum(each.completion_tokens for each in completions), "length" in reasons)


RowOutcome = Answer | TprankError


def with_system(messages: Any, system: str | None) -> Any:
    """A row's messages, with --system first. The row's own system message wins."""
    match messages:
        case [{"role": role}, *_] if system is not None and role != "system":
            return [{"role": "system", "content": system}, *messages]
    return messages


def with_image_paths(fields: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The request's `images` and `messages`, where it has them, with paths that start from `folder`."""
    return _with_paths(fields, lambda path: _from_folder(folder, path))


def recording_of(row: Row, folder: Path) -> Path | bytes | None:
    """The row's recording, if it has one: a path that starts from `folder`, or a file's content."""
    audio = row.fields.get("audio") if row.kind is Kind.PLAIN else None
    return _from_folder(folder, audio) if isinstance(audio, str) else audio


def named_files(row: Row, folder: Path) -> list[Path]:
    """The row's image files, or its recording's. Their paths start from `folder`."""
    if isinstance(audio := recording_of(row, folder), Path):
        return [audio]
    if row.kind is Kind.PLAIN and "images" not in row.fields:
        return []
    fields = row.fields.get("body") if row.kind is Kind.OPENAI else row.fields
    paths: list[str] = []
    _with_paths(fields if isinstance(fields, dict) else {}, paths.append)
    return [_from_folder(folder, path) for path in paths]


def files_digest(row: Row, folder: Path) -> str | None:
    """A digest of what the row's files hold now. None if it names none, or one can't be read."""
    if not (paths := named_files(row, folder)):
        return None
    try:
        if recording_of(row, folder) is None:
            digests = [hashlib.sha256(images.read(path)).digest() for path in paths]
        else:
            digests = list(map(_recording_digest, paths))
    except (ValueError, OSError):
        return None
    return hashlib.sha256(b"".join(digests)).hexdigest()[:_FILES_DIGEST_DIGITS]


def _recording_digest(path: Path) -> bytes:
    if not stat.S_ISREG(path.stat().st_mode):  # a pipe or a device may never end
        raise ValueError(f"{path} is not a regular file")
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def _from_folder(folder: Path, path: str) -> Path:
    """The file that a path names. macOS and other systems spell an accented letter differently, and both count."""
    if path.startswith("~/"):
        folder, path = Path.home(), path[2:].lstrip("/")
    if path.isascii():
        return folder / path
    spellings = (folder / each for each in (path, normalize("NFC", path), normalize("NFD", path)))
    return next(filter(os.path.exists, spellings), folder / path)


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
