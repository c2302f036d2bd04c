"""Hostfiles in MPICH's syntax (`host:4`) or Open MPI's (`host slots=4`), or as a spreadsheet saves them (`host;4`)."""

import re
from collections import Counter
from pathlib import Path

from tprank.errors import StartupError

_FORMS = "HOST, HOST:SLOTS or HOST slots=SLOTS, or a comment that starts with #"
_ENTRY = re.compile(r"(?P<host>(?:\w[\w.-]*@)?\w[\w.-]*)(?::(?P<slots>\S+))?(?P<options>(?: \S+)*)", re.ASCII)
_HEADER = re.compile(r"hosts|hostnames?|(host|node)(s| ?name)?[ ,;:]+(slots|ranks|tasks|cores|cpus|count)", re.I)
_NEXT_HOST = re.compile(r"[,;]+(?![,;]|[-+]?\d+(?![\w.-])|[\w-]+=)")
_SLOTS = ("slots", "cpu", "count")
_MAX_SLOTS = ("max_slots", "max-slots")


def read(path: Path) -> dict[str, int]:
    """Each host's slots, in the file's order. A host without a number has one slot for each line that names it."""
    slots: Counter[str] = Counter()
    for number, line in _without_header(_lines(path)):
        for entry in _NEXT_HOST.split(line):
            try:
                host, count = _parse(re.sub("[,;]+", " ", entry))
            except ValueError as error:
                raise StartupError(f"{path}, line {number}: {error}") from None
            slots[host] += count
    if not slots.total():
        raise StartupError(f"the hostfile {path} lists no host")
    return dict(+slots)


def _lines(path: Path) -> list[tuple[int, str]]:
    """The numbered lines that say something, without comments, quotes or spare spaces."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"can't read the hostfile {path}: {error.strerror}") from None
    from tprank import charset  # a start without a hostfile has no need of charset-normalizer

    text = next(iter(charset.readings(data).values()), None)  # hosts have ASCII names, so any code page will do
    if text is None:
        raise StartupError(f"the hostfile {path} is not text in a common encoding; save it as UTF-8")
    lines = []
    for number, line in enumerate(text.lstrip("\ufeff").splitlines(), 1):
        words = " ".join(line.partition("#")[0].replace('"', "").split())
        if tidy := re.sub(r" ?([=:,;]) ?", r"\1", words).strip(",;"):
            lines.append((number, tidy))
    return lines


def _without_header(lines: list[tuple[int, str]]) -> list[tuple[int, str]]:
    """The lines after a spreadsheet's header, if there is one. It may have a title above it."""
    ends = [end for end, (_, line) in enumerate(lines[:2], 1) if _HEADER.fullmatch(line)]
    return lines[max(ends, default=0) :]


def _parse(entry: str) -> tuple[str, int]:
    match = _ENTRY.fullmatch(entry)
    if not match:
        raise ValueError(f"{entry[:60]!r} should be {_FORMS}")
    slots, most = match["slots"], None
    for option in match["options"].split():
        name, _, value = option.lower().partition("=")
        if slots is None and (name in _SLOTS or option.isdigit()):
            slots = option if option.isdigit() else value
        elif name in _MAX_SLOTS:
            most = value
        else:
            raise ValueError(f"can't use {option[:40]!r}; a line is {_FORMS}")
    count = next(value for value in (slots, most, "1") if value is not None)
    if not re.fullmatch(r"[0-9]{1,5}", count):
        raise ValueError(f"the number of slots should be a whole number, not {count[:40]!r}")
    return match["host"], int(count)
