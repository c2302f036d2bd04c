"""The input file as numbered lines of text, whatever its encoding and line ends."""

import codecs
import io
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

from tprank.errors import InvalidRequest, TprankError
from tprank.protocol import limits

ROW_CHARS = 2 * limits.MESSAGE_BYTES
"""No request is this long, even with escapes. Reading stops here, so that one row can't use up the memory."""

_UNDECODABLE, _CUT = "\udffe", "\udfff"  # lone surrogates, which no decoded text holds, mark the two faults of a line
codecs.register_error("tprank.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))

_MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8",
}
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
# What other code pages look like when read as Windows-1252: its rarest characters, a run of accented letters, or a
# symbol inside a word.
_NOT_WESTERN = re.compile(
    rb"[\x81-\x83\x86-\x8b\x8d-\x90\x98\x9a\x9b\x9d-\x9f\xd0\xdd\xde\xf0\xfd-\xff]"
    rb"|[\xc0-\xff]{3}|[\x80-\xff]{5}|[A-Za-z][\xa1-\xac\xaf-\xb3\xb6\xb8-\xbf]+[A-Za-z\xc0-\xff]"
)
_MULTIBYTE = re.compile(f"[^\x00-\x7f{_UNDECODABLE}]")
_BLOCK = 2**16


class TextFile:
    """A file that can be read many times over, and that notices if it changes meanwhile."""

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
        self.guessed = encoding is None and self.encoding == "Windows-1252"

    def close(self) -> None:
        self._file.close()

    def pieces(self, size: int) -> Iterator[str]:
        """The text from its start, in pieces that end at a line's end or after `size` characters."""
        with self._bytes() as data, io.TextIOWrapper(data, self.encoding, "tprank.mark") as text:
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

    def _bytes(self) -> io.BufferedReader:
        """A reader at the file's start. It shares the file's position, so only the newest may be used."""
        os.lseek(self._file.fileno(), 0, os.SEEK_SET)
        return io.BufferedReader(io.FileIO(self._file.fileno(), closefd=False))

    def _choose_encoding(self, given: str | None) -> str:
        head = os.pread(self._file.fileno(), 4096, 0)
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise TprankError(f"{self.path} is {what}")
        if known := given or next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
            return known
        even, odd = head[::2].count(0), head[1::2].count(0)
        if even + odd > len(head) / 16:
            if min(even, odd) > max(even, odd) / 8:
                raise TprankError(f"{self.path} is not text; if it is, name its encoding with --encoding")
            return "UTF-16-BE" if even > odd else "UTF-16-LE"
        return "Windows-1252" if self._is_western() else "UTF-8"

    def _is_western(self) -> bool:
        """Whether the file has bytes beyond ASCII, none of which is UTF-8, and which make sense as Windows-1252."""
        decoder, found, before = codecs.getincrementaldecoder("utf-8")("tprank.mark"), False, b""
        with self._bytes() as data:
            while block := data.read(_BLOCK):
                if not (before + block).isascii():
                    if _MULTIBYTE.search(decoder.decode(block)) or _NOT_WESTERN.search(before + block):
                        return False
                    found = True
                before = block[-8:]
        return found
