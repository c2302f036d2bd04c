"""The encoding of a text file that a user wrote.

A code page is never guessed, since the same bytes are plausible text in several. The user is shown charset-normalizer's
readings, and names the right one.
"""

import codecs
import io
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import BinaryIO

from charset_normalizer import from_bytes

DEFAULT = "UTF-8"
_MARKS = {"UTF-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "UTF-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)}
_WITH_NULS = ["utf_8", "utf_16_le", "utf_16_be"]
_CODE_PAGES = [
    *("cp1252", "cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "mac_roman"),
    *("cp850", "cp866", "iso8859_2", "koi8_r", "cp932", "euc_jp", "gb18030", "cp949", "cp950"),
]
"""What Windows, macOS and spreadsheets save text in. A message shows their readings in this order."""
_THRESHOLD = 0.5  # of oddness; at the library's own 0.2, it declines the right reading of a text with many accents
_WORD_BEYOND_ASCII = re.compile(r"[A-Za-z]{0,12}(?:[^\0-\x7f][A-Za-z]*)+")
_SAMPLE_CHARS = 32


class UnknownEncoding(ValueError):
    """A file's bytes don't tell its encoding. The message, which follows the file's name, shows what it could say."""


def encoding_of(opened: Callable[[], AbstractContextManager[BinaryIO]]) -> str:
    """Python's name for the encoding of the bytes that `opened` gives each time."""
    with opened() as file:
        head = file.read(4)
    for name, marks in _MARKS.items():
        if head.startswith(marks):
            return name
    with opened() as file, io.TextIOWrapper(file, DEFAULT, "surrogateescape") as text:
        if _is_utf8(text):
            return DEFAULT
    with opened() as file:
        data = file.read()
    names = _WITH_NULS if b"\0" in data else _CODE_PAGES
    readings = from_bytes(data, cp_isolation=names, threshold=_THRESHOLD, preemptive_behaviour=False)
    # The library merges the encodings that give the same text. Its ranking of the rest is often wrong.
    texts = {min(reading.could_be_from_charset, key=names.index): str(reading) for reading in readings}
    is_binary = list(texts) == ["utf_8"] and data.count(0) > len(data) / 16
    if not texts or is_binary:
        raise UnknownEncoding("is not text in UTF-8 or any other common encoding")
    if len(texts) > 1 or names is _CODE_PAGES:
        ordered = {name: texts[name] for name in names if name in texts}
        raise UnknownEncoding(f"is not UTF-8, and could read {_samples(ordered)}")
    return next(iter(texts))


def _is_utf8(text: io.TextIOWrapper) -> bool:
    """Whether most of a text's bytes beyond ASCII are valid UTF-8, so that it is at worst damaged."""
    valid, invalid, has_nul = 0, 0, False
    while piece := text.read(2**16):
        has_nul |= "\0" in piece
        if not piece.isascii():
            decoded = len(piece.encode(errors="ignore"))
            valid += decoded - len(piece.encode("ascii", "ignore"))
            invalid += len(piece.encode(errors="surrogateescape")) - decoded
    if has_nul:  # ASCII in UTF-16 is valid UTF-8 too
        return valid > 0 and invalid == 0
    return valid >= invalid


def _samples(texts: dict[str, str]) -> str:
    """A few words of each reading, from the line on which the most of them differ."""
    lines = zip(*(text.split("\n") for text in texts.values()), strict=False)
    telling = max(lines, key=lambda readings: (len(set(readings)), not readings[0].isascii()))
    words = (" ".join(_WORD_BEYOND_ASCII.findall(line)) or line for line in telling)
    return ", ".join(f"{sample[:_SAMPLE_CHARS]!r} in {name}" for name, sample in zip(texts, words, strict=True))
