"""The encoding of a text file that a user wrote: what its mark says, UTF-8, or else charset-normalizer's guess."""

import codecs
import io
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import BinaryIO

DEFAULT = "UTF-8"
_MARKS = {
    **dict.fromkeys([codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE], "UTF-32"),
    **dict.fromkeys([codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE], "UTF-16"),
}
_WITH_NULS = {"utf_8": DEFAULT, "utf_16_le": "UTF-16-LE", "utf_16_be": "UTF-16-BE"}
_WITHOUT_NULS = {"cp1252": "Windows-1252"}  # nearly any even number of bytes is some Chinese text in UTF-16
ENCODINGS = [DEFAULT, "Windows-1252", "UTF-16", "UTF-32", "UTF-16-LE", "UTF-16-BE"]
_THRESHOLD = 0.5  # of oddness; the library's own 0.2 declines short texts with a few symbols or accents
_DECODED = re.compile("[^\0-\x7f\udc80-\udcff]")


def encoding_of(file: io.BytesIO) -> str:
    """The name of the encoding of a file in memory."""
    return encoding_of_stream(lambda: io.BytesIO(file.getvalue()))


def encoding_of_stream(opened: Callable[[], AbstractContextManager[BinaryIO]]) -> str:
    """The name of the encoding of the bytes that `opened` gives each time. For a guess, all are held in memory."""
    with opened() as file:
        head = file.read(4)
    if marked := next((name for mark, name in _MARKS.items() if head.startswith(mark)), None):
        return marked
    with opened() as file, io.TextIOWrapper(file, DEFAULT, "surrogateescape") as text:
        if _is_utf8(text):
            return DEFAULT
    with opened() as file:
        data = file.read()
    from charset_normalizer import from_bytes  # an install from before it was needed still reads UTF-8

    names = _WITH_NULS if b"\0" in data else _WITHOUT_NULS
    best = from_bytes(data, cp_isolation=list(names), threshold=_THRESHOLD, preemptive_behaviour=False).best()
    return names[best.encoding] if best else DEFAULT


def _is_utf8(text: io.TextIOWrapper) -> bool:
    """Whether a text has no NUL, and either is ASCII or has a valid character beyond it. It may be damaged as well."""
    is_ascii, has_valid = True, False
    while piece := text.read(2**16):
        if "\0" in piece:
            return False
        is_ascii, has_valid = is_ascii and piece.isascii(), has_valid or bool(_DECODED.search(piece))
    return is_ascii or has_valid
