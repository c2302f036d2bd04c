"""The encoding of a text file that a user wrote: UTF-8, or else charset-normalizer's guess."""

import io
import re
from collections.abc import Iterable
from typing import BinaryIO

from charset_normalizer import from_bytes

DEFAULT = "UTF-8"
_MARKED = {"utf_8": DEFAULT, "utf_16": "UTF-16", "utf_32": "UTF-32"}
_WITH_NULS = _MARKED | {"utf_16_le": "UTF-16-LE", "utf_16_be": "UTF-16-BE"}
_WITHOUT_NULS = _MARKED | {"cp1252": "Windows-1252"}  # nearly any even number of bytes is some Chinese text in UTF-16
ENCODINGS = list((_WITHOUT_NULS | _WITH_NULS).values())
_THRESHOLD = 0.5  # of oddness; the library's own 0.2 declines short texts with a few symbols or accents
_UNDECODED = re.compile("[\udc80-\udcff]")


def encoding_of(file: BinaryIO) -> str:
    """The name of a file's encoding. Any but the default is a guess, for which the whole file is held in memory."""
    with io.TextIOWrapper(file, DEFAULT, "surrogateescape") as text:
        if _is_utf8(iter(lambda: text.readline(2**16), "")):
            return DEFAULT
        file.seek(0)
        names = _WITH_NULS if b"\0" in (data := file.read()) else _WITHOUT_NULS
    best = from_bytes(data, cp_isolation=list(names), threshold=_THRESHOLD, preemptive_behaviour=False).best()
    return names[best.encoding] if best else DEFAULT


def _is_utf8(lines: Iterable[str]) -> bool:
    """Whether the lines are UTF-8 text. Damaged ones don't count against it if another is valid beyond ASCII."""
    has_valid = has_damaged = False
    for line in lines:
        if "\0" in line:
            return False
        if not line.isascii():
            is_damaged = bool(_UNDECODED.search(line))
            has_valid, has_damaged = has_valid or not is_damaged, has_damaged or is_damaged
    return has_valid or not has_damaged
