"""Text from users, models and peers, made safe for a terminal or a log."""

import re
import sys

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with control characters, which could move the cursor or worse, spelled out. Newlines and tabs stay."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def say(text: str) -> None:
    """Write a line of the log, which is stderr."""
    try:
        sys.stderr.write(printable(text) + "\n")
        sys.stderr.flush()
    except OSError:  # a closed terminal is no reason to stop serving
        return


def first_line(error: object) -> str:
    return str(error).strip().partition("\n")[0]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
