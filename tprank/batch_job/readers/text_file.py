"""An input of text, which gzip or zstd may have packed, as numbered lines."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from typing import BinaryIO, cast

from tprank import charset
from tprank.batch_job.readers.layout import InputLayout
from tprank.batch_job.readers.table import InputFile, Record, Table, check_unpacked
from tprank.errors import InvalidRequest, TprankError
from tprank.protocol import limits

ROW_CHARS = 2 * limits.MESSAGE_BYTES
"""The most characters read of one row, which bounds its memory. No request is this long, even with escapes."""

_UNDECODABLE, _CUT = "\udffe", "\udfff"  # lone surrogates, which no decoded text holds, mark the two faults of a line
codecs.register_error("tprank.mark", lambda error: (_UNDECODABLE, getattr(error, "end", 0)))

_GZIP, _ZSTD = b"\x1f\x8b", (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd begins with a skippable frame
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip archive; give it unpacked, and without --format",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file; give a workbook unpacked, and without --format",
    b"PAR1\x15": "a Parquet file; give it unpacked, and without --format",
    **dict.fromkeys([_GZIP, *_ZSTD], "compressed twice; unpack it first"),
    b"\xfd7zXZ": "compressed with xz; unpack it first",
    b"BZh91AY": "compressed with bzip2; unpack it first",
    b"ARROW1\0": "an Arrow or Feather file; save it as Parquet",
    **dict.fromkeys([b"$FL2@", b"$FL3@", b"<stata_dta>"], "an SPSS or Stata file; export it as CSV"),
    b"%PDF-": "a PDF file; give plain text",
    b"{\\rtf": "rich text; save it as plain text",
}


class TextFile:
    """The input file as text. `suffix` is that of its name, apart from a compressor's."""

    def __init__(self, file: InputFile, encoding: str | None = None) -> None:
        self.path = path = file.path
        self.suffix = (path.with_suffix("") if path.suffix.lower() in (".gz", ".zst", ".zstd") else path).suffix.lower()
        self._file = file
        if file.head.startswith((_GZIP, *_ZSTD)):
            self._measure()
        self.encoding = self._choose_encoding(encoding)

    def pieces(self, size: int) -> Iterator[str]:
        """The text from its start, in pieces that end at a line's end or after `size` characters."""
        with self._unpacked() as data, io.TextIOWrapper(data, self.encoding, "tprank.mark") as text:
            try:
                while piece := text.readline(size):
                    self._file.require_unchanged()
                    # `cat` leaves byte-order marks in the middle too, and DOS marks a file's end.
                    yield piece.lstrip("\ufeff").removesuffix("\x1a")
            except UnicodeError as error:
                raise TprankError(f"can't read {self.path} as {self.encoding}: {error}") from None

    def lines(self) -> Iterator[tuple[int, str]]:
        """Each line with its number, from 1, and its newline. Ask for its `fault` before trusting it."""
        pieces = self.pieces(ROW_CHARS)
        for number, line in enumerate(pieces, 1):
            if len(line) >= ROW_CHARS - 1 and not line.endswith("\n"):
                next((rest for rest in pieces if rest.endswith("\n")), None)
                yield number, _CUT + "\n"
            else:
                yield number, line

    def fault(self, text: str) -> InvalidRequest | None:
        """Why a text is not what its author wrote, if it isn't."""
        if _CUT in text:
            return InvalidRequest(f"the row has more than {ROW_CHARS:,} characters, which no request can hold")
        if _UNDECODABLE in text:
            return InvalidRequest(
                f"the row is not valid {self.encoding}; save the file as UTF-8, or name its encoding with --encoding"
            )
        return None

    def readings(self) -> dict[str, str]:
        """The texts that a part of the file plausibly is, by encoding."""
        with self._unpacked() as data:
            return charset.readings(charset.sample_of(data))

    @contextlib.contextmanager
    def _unpacked(self) -> Iterator[BinaryIO]:
        """The file's bytes from their start."""
        try:
            with self._file.from_start() as file:
                if self._file.head.startswith(_GZIP):
                    yield cast(BinaryIO, gzip.GzipFile(fileobj=file))
                elif self._file.head.startswith(_ZSTD):
                    import pyarrow

                    yield pyarrow.input_stream(file, compression="zstd")
                else:
                    yield file
        except (OSError, EOFError, zlib.error) as error:
            raise TprankError(f"can't read {self.path}, which may be damaged or cut short: {error}") from None

    def _measure(self) -> None:
        size = 0
        with self._unpacked() as data:
            while piece := data.read(2**20):
                check_unpacked(self.path, self._file.size, size := size + len(piece))

    def _choose_encoding(self, given: str | None) -> str:
        with self._unpacked() as data:
            head = data.read(4096)
        for magic, what in _NOT_TEXT.items():
            if head.startswith(magic):
                raise TprankError(f"{self.path} is {what}")
        if given:
            return given
        try:
            with self._unpacked() as data:
                return charset.encoding_of(data)
        except charset.UnknownEncoding as error:
            cure = "name its encoding with --encoding; with utf-8, only the rows that are damaged fail"
            raise TprankError(f"{self.path} {error}; {cure}") from None


class TextTable(Table):
    """Plain text as a table, whose one column has each line that isn't blank."""

    format_name = "text, a prompt a line"

    def __init__(self, file: TextFile, layout: InputLayout) -> None:
        self._file, self.columns = file, [layout.audio_column or "prompt"]
        if layout.audio_column:
            self.format_name = "text, a path a line"
        layout.check_named(f"{file.path}, read as plain text (--format names another format)", self.columns)

    def records(self, columns: Sequence[int]) -> Iterator[Record]:
        for line, text in self._file.lines():
            if text.strip():
                yield line, [text.rstrip()] * len(columns), self._file.fault(text)
