"""The log of a process that sees prompts, and must never write one down.

Our own lines name a request by its id. An exception's message may quote anything that its code was given, so where that
code handles requests, the log gets the exception's type and traceback without its message.
"""

import logging
import traceback
from pathlib import Path
from typing import Any

from tprank.terminal import printable

_SEES_TEXT = ("tprank.frontend.service", "tprank.gateway")
_SEES_NUMBERS = ("tprank.worker", "tprank.parallel")  # the service calls these, with arrays alone
_WITHHELD = "(message withheld: it may quote a request)"


def configure(speaker: str) -> None:
    """Send this process's warnings to stderr, each beginning with `speaker`, such as "rank 0"."""
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(f"tprank: {speaker}: %(message)s"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING)


def cause(error: BaseException) -> str:
    """One line about an unexpected exception."""
    if not _may_quote_text(error):
        return f"{type(error).__name__}: {error}"
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {Path(place.filename).name}, line {place.lineno}"


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        record.exc_text = None  # another handler may have left its own account here
        return printable(super().format(record))

    def formatException(self, ei: Any) -> str:
        errors = _with_causes(ei[1])
        if not any(map(_may_quote_text, errors)):
            return super().formatException(ei)
        return "\n\nwhich led to:\n\n".join(
            "Traceback (most recent call last):\n"
            + "".join(traceback.format_tb(error.__traceback__))
            + f"{type(error).__name__} {_WITHHELD}"
            for error in reversed(errors)
        )


def _with_causes(error: BaseException | None) -> list[BaseException]:
    """An exception, the members of a group, and all that led to them."""
    found = [error] if error else []
    for one in found:
        related = (one.__cause__ or one.__context__, *(one.exceptions if isinstance(one, BaseExceptionGroup) else ()))
        found += [other for other in related if other is not None and other not in found]
    return found


def _may_quote_text(error: BaseException) -> bool:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    innermost = next((name for name in reversed(modules) if name.startswith(_SEES_TEXT + _SEES_NUMBERS)), "")
    return innermost.startswith(_SEES_TEXT)
