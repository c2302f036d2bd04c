"""What the readers of all input formats share: the file as numbered lines of text, and the rows that they make."""

import codecs
import json
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any

from tprank import charset
from tprank.errors import InvalidRequest, TprankError
from tprank.protocol import limits
from tprank.terminal import say

ROW_CHARS = 2 * limits.MESSAGE_BYTES
"""The most characters read of one row, which bounds its memory. No request is this long, even with escapes."""

_UNDECODABLE, _CUT = "\udffe", "\udfff"  # lone surrogates, which no decoded text holds, mark the two faults of a line
codecs.register_error("tprank.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))

_NOT_TEXT = {
    b"PK\x03\x04": "a spreadsheet or a zip archive; save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file; save it as CSV",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; unpack it first",
    b"\xfd7zXZ": "compressed with xz; unpack it first",
    b"PAR1\x15": "a Parquet file; export it as JSON Lines",
    b"%PDF-": "a PDF file; give plain text",
    b"{\\rtf": "rich text; save it as plain text",
}


class Kind(StrEnum):
    PLAIN = "plain"  # from a text or CSV file; its prompt goes through the chat template
    JSON = "json"
    OPENAI = "openai"


@dataclass(frozen=True)
class Row:
    """One request of the input. `number` counts rows from 1, whatever lies between them; `line` is where it starts."""

    number: int
    line: int
    kind: Kind
    given_id: str | int | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    metadata: Any = None
    fault: InvalidRequest | None = None

    @property
    def id(self) -> str | int:
        return self.number if self.given_id is None else self.given_id

    def canonical(self) -> bytes:
        """What the row says, apart from how the file spells it. Stored digests depend on these bytes."""
        content = None if self.fault else [self.kind, self.id, self.fields, self.metadata]
        return json.dumps([self.number, content], sort_keys=True).encode()


class TextFile:
    """The input file, which can be read many times over, and notices if it changes meanwhile."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path = path
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise TprankError(f"{path} is not a regular file; a job that can resume has to read its input again")
            self._file = path.open("rb")
        except OSError as error:
            raise TprankError(f"can't read {path}: {error.strerror}") from None
        try:
            self._version = self._current_version()
            self.encoding = self._choose_encoding(encoding)
        except BaseException:
            self.close()
            raise
        if encoding is None and self.encoding != charset.DEFAULT:
            say(f"tprank: {path} isn't UTF-8, and is read as {self.encoding} (--encoding names another)")

    def close(self) -> None:
        self._file.close()

    def pieces(self, size: int) -> Iterator[str]:
        """The text from its start, in pieces that end at a line's end or after `size` characters."""
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)  # passes share the position, so only the newest may go on
        with open(self._file.fileno(), encoding=self.encoding, errors="tprank.mark", closefd=False) as text:
            try:
                while piece := text.readline(size):
                    if self._current_version() != self._version:
                        raise TprankError(f"{self.path} changed while it was being read; run the command again")
                    # `cat` leaves byte-order marks in the middle too, and DOS marks a file's end.
                    yield piece.lstrip("\ufeff").removesuffix("\x1a")
            except (OSError, UnicodeError) as error:
                raise TprankError(f"can't read {self.path} as {self.encoding}: {error}") from None

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number, from 1, and its newline. Pass it to `check` before trusting it."""
        pieces = self.pieces(ROW_CHARS)
        for number, line in enumerate(pieces, 1):
            if len(line) >= ROW_CHARS - 1 and not line.endswith("\n"):
                next((rest for rest in pieces if rest.endswith("\n")), None)
                yield number, _CUT + "\n"
            else:
                yield number, line

    def check(self, text: str) -> None:
        """Refuse text that is not what its author wrote."""
        if _CUT in text:
            raise InvalidRequest(f"the row has more than {ROW_CHARS:,} characters, which no request can hold")
        if _UNDECODABLE in text:
            raise InvalidRequest(
                f"the row is not valid {self.encoding}; save the file as UTF-8, or name its encoding with --encoding"
            )

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _choose_encoding(self, given: str | None) -> str:
        head = os.pread(self._file.fileno(), 4096, 0)
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise TprankError(f"{self.path} is {what}")
        encoding = given or charset.encoding_of(os.fdopen(self._file.fileno(), "rb", closefd=False))
        if not given and encoding == charset.DEFAULT and head.count(0) > len(head) / 16:
            raise TprankError(f"{self.path} is not text; if it is, name its encoding with --encoding")
        return encoding
