"""The encoding of a text file that a user wrote, by one call of charset-normalizer.

Unicode is taken as it is found. A code page never is, since the library's choice among them is often wrong: the user is
shown the plausible readings, and names the right one.
"""

import math
import re
from functools import partial
from typing import BinaryIO

from charset_normalizer import from_bytes

_ENCODINGS = [
    *("utf_8", "utf_16", "utf_32", "cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("cp874", "mac_roman", "cp850", "cp866", "iso8859_2", "koi8_r", "cp932", "euc_jp", "gb18030", "cp949", "cp950"),
]
"""What Windows, macOS and spreadsheets save text in. A message shows their readings in this order."""
_WITH_NULS = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
"""No code page's text has NULs, and almost any bytes without them would pass for Chinese in UTF-16."""
_MOST_CHAOS = 0.5  # of a plausible reading; the library's own 0.2 declines the right one of a text with many accents
_PIECE_BYTES = 2**15
_WORD_BEYOND_ASCII = re.compile(r"[A-Za-z]{0,12}(?:[^\0-\x7f][A-Za-z]*)+")
_SHOWN_CHARS = 32


class UnknownEncoding(ValueError):
    """A file's bytes don't tell its encoding. The message, which follows the file's name, shows what it could say."""


def readings(data: bytes) -> dict[str, str]:
    """The different texts that these bytes plausibly are, by encoding. UTF-8 is the only one, however odd its text."""
    names = _WITH_NULS if b"\0" in data else _ENCODINGS
    matches = from_bytes(data, cp_isolation=names, threshold=math.inf, preemptive_behaviour=False)
    found = {min(match.could_be_from_charset, key=names.index): match for match in matches}
    if "utf_8" in found and (names is _ENCODINGS or not data.isascii()):  # ASCII with NULs may be UTF-16
        return {"utf_8": str(found["utf_8"])}
    plausible = (name for name in names if name in found and (found[name].bom or found[name].chaos < _MOST_CHAOS))
    return {name: str(found[name]) for name in plausible}


def encoding_of(file: BinaryIO) -> str:
    """Python's name for the encoding of a file. Raises UnknownEncoding unless its only reading is Unicode."""
    texts = readings(sample_of(file))
    if not texts:
        raise UnknownEncoding("is not text in UTF-8 or any other common encoding")
    first, *others = texts
    if others or not first.startswith("utf"):
        raise UnknownEncoding(f"is not UTF-8, and could read {excerpts(texts)}")
    return first.upper().replace("_", "-")


def sample_of(file: BinaryIO) -> bytes:
    """The first part of a file that is not plain ASCII, or else its start. The library holds all that it is given."""
    pieces = iter(partial(file.read, _PIECE_BYTES), b"")
    start = next(pieces, b"")
    sample = next((piece for piece in pieces if not piece.isascii()), start) if start.isascii() else start
    sample += next(pieces, b"")
    if len(sample) < 2 * _PIECE_BYTES:
        return sample
    # End between characters: always of UTF-8, whose continuation bytes are 10xxxxxx, and if possible of the others,
    # in each of which a byte below "0" at the end of a group of four ends one.
    ends = range(len(sample) - 1, _PIECE_BYTES, -1)
    return sample[: max(ends, key=lambda end: (sample[end] >> 6 != 0b10, end % 4 == 0, sample[end - 1] < ord("0")))]


def excerpts(texts: dict[str, str]) -> str:
    """A few words of each reading, from the line on which the most of them differ."""
    lines = zip(*(text.split("\n") for text in texts.values()), strict=False)
    telling = max(lines, key=lambda readings: (len(set(readings)), not readings[0].isascii()))
    words = (" ".join(_WORD_BEYOND_ASCII.findall(line)) or line for line in telling)
    return ", ".join(f"{sample[:_SHOWN_CHARS]!r} in {name}" for name, sample in zip(texts, words, strict=True))
