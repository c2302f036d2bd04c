"""What the parts of a job share: tables of cells, the rows that become requests, and their answers."""

import hashlib
import json
import os
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

from tprank.batch_job import migration
from tprank.errors import InvalidRequest, TprankError

_UNPACKED_BYTES, _UNPACKED_RATIO = 2**28, 500
_SORTED = json.JSONEncoder(sort_keys=True, default=lambda image: {"sha256": hashlib.sha256(image).hexdigest()})

ALIASES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
RAW_WITH_SYSTEM = "is raw text, which can't take --system; give messages instead"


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
    images_digest: str | None = None  # of the files that it names, from when it is sent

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


Record = tuple[int, Sequence[Any], InvalidRequest | None]
"""A table's row: its line, its cells, and why they can't be trusted, if they can't. A cell that it lacks is None."""


class Table(Protocol):
    """An input as named columns. A column without a title has an empty name, and two may have the same."""

    format_name: str

    @property
    def columns(self) -> list[str]: ...

    def records(self, columns: Sequence[int]) -> Iterator[Record]:
        """Every row, with the cells of these columns."""

    def notes(self) -> Iterator[str]:
        """Notes on what a user could expect to be read otherwise."""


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


def changed(path: Path) -> TprankError:
    return TprankError(f"{path} changed while it was being read; run the command again")


def check_unpacked(path: Path, packed: int, unpacked: int) -> None:
    """Refuse a small file that would take hours, or all memory, to read."""
    if unpacked > max(_UNPACKED_BYTES, _UNPACKED_RATIO * packed):
        raise TprankError(
            f"{path} unpacks to more than {_UNPACKED_BYTES // 2**20} MiB and {_UNPACKED_RATIO} times its size, "
            "which is the limit; if that is right, save it without compression"
        )


def with_system(messages: Any, system: str | None) -> Any:
    """A row's messages, with --system first. The row's own system message wins."""
    match messages:
        case [{"role": role}, *_] if system is not None and role != "system":
            return [{"role": "system", "content": system}, *messages]
    return messages
