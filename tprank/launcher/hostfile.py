"""Hostfiles in MPICH's syntax (`host:4`) or Open MPI's (`host slots=4`), and dealing ranks out to their slots."""

import codecs
import re
from collections import Counter
from pathlib import Path

from tprank.errors import StartupError

_LINE = re.compile(r"(?P<host>(?:\w[\w.-]*@)?\w[\w.-]*)(?:\s*:\s*(?P<slots>\S+))?(?P<options>(?:\s+\S+)*)", re.ASCII)
_SLOTS = ("slots", "cpu", "count")
_MAX_SLOTS = ("max_slots", "max-slots")


def read(path: Path) -> dict[str, int]:
    """Each host's slots, in the file's order. A host without a number has one slot for each line that names it."""
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if utf16 else "utf-8-sig", "replace")
    except OSError as error:
        raise StartupError(f"can't read the hostfile {path}: {error.strerror}") from None
    slots: Counter[str] = Counter()
    for number, line in enumerate(text.splitlines(), 1):
        if entry := " ".join(line.partition("#")[0].split()):
            try:
                host, count = _parse(entry)
            except ValueError as error:
                raise StartupError(f"{path}, line {number}: {error}") from None
            slots[host] += count
    if not slots.total():
        raise StartupError(f"the hostfile {path} lists no host")
    return dict(+slots)


def _parse(entry: str) -> tuple[str, int]:
    match = _LINE.fullmatch(re.sub(r" ?= ?", "=", entry))
    if not match:
        raise ValueError(f"{entry[:60]!r} should be HOST, HOST:SLOTS or HOST slots=SLOTS")
    slots, most = match["slots"], None
    for option in match["options"].split():
        name, _, value = option.lower().partition("=")
        if name in _SLOTS and slots is None:
            slots = value
        elif name in _MAX_SLOTS:
            most = value
        else:
            raise ValueError(f"can't use {option[:40]!r}; a line is HOST, HOST:SLOTS or HOST slots=SLOTS")
    count = next(value for value in (slots, most, "1") if value is not None)
    if not re.fullmatch(r"[0-9]{1,5}", count):
        raise ValueError(f"the number of slots should be a whole number, not {count[:40]!r}")
    return match["host"], int(count)


def deal(slots: dict[str, int], ranks: int | None, replicas: int) -> list[list[str]]:
    """The host of each rank of each replica.

    Slots are filled in order, so a replica spans as few hosts as it can. Ranks beyond the slots are spread evenly.
    """
    seats = [host for host, count in slots.items() for _ in range(count)]
    ranks = ranks or max(1, len(seats) // replicas)
    total = ranks * replicas
    hosts = seats[:total] if total <= len(seats) else [seats[index * len(seats) // total] for index in range(total)]
    return [hosts[first : first + ranks] for first in range(0, total, ranks)]
