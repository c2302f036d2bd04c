"""A text, as it arrives in pieces, split into regions that lie between delimiters."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NamedTuple, Self

import regex  # type: ignore[import-untyped]


class Delimiter(NamedTuple):
    pattern: Any  # of the regex package, which unlike re can say that a text may yet become a match
    may_grow: bool  # whether further text could lengthen a match

    @classmethod
    def literal(cls, text: str) -> Self:
        return cls(regex.compile(regex.escape(text)), may_grow=False)

    @classmethod
    def matching(cls, pattern: str) -> Self:
        return cls(regex.compile(pattern, regex.DOTALL), may_grow=True)


class Region(NamedTuple):
    """A kind of stretch in a text. Without closings, it runs to the text's end."""

    name: str
    openings: tuple[Delimiter, ...] = ()
    closings: tuple[Delimiter, ...] = ()
    only_leads: bool = False  # it can't open after text that is outside the regions


class Role(Enum):
    OPENING = auto()
    TEXT = auto()
    CLOSING = auto()


class Span(NamedTuple):
    region: str
    role: Role
    start: int  # in the whole text
    text: str


@dataclass
class Splitter:
    """Splits one text. It holds back the text that may be the start of a delimiter, and keeps nothing else.

    What is in none of the `regions` is in `outside`, whose closings are markup that opens nothing.
    """

    regions: tuple[Region, ...]
    outside: Region
    position: int = 0  # of the text that is held
    _held: str = ""
    _open: Region | None = None
    _has_outside_text: bool = False

    def primed(self, prefix: str) -> Self:
        """A splitter that has read this much already, and counts positions from its end."""
        splitter = replace(self, position=-len(prefix))
        splitter.push(prefix)
        return splitter

    def fork(self) -> Self:
        return replace(self)

    def push(self, text: str, *, is_last: bool = False) -> list[Span]:
        """The spans that this piece decides. After the last piece, nothing is held."""
        text, at, spans = self._held + text, 0, list[Span]()

        def add(region: Region, role: Role, start: int, end: int) -> None:
            start = max(start, -self.position)  # a prefix's own text is no part of any span
            if start < end or role is not Role.TEXT:
                spans.append(Span(region.name, role, self.position + start, text[start:end]))

        while True:
            current = self._open or self.outside
            start, end, opened = self._next_delimiter(text, at, is_last)
            add(current, Role.TEXT, at, start)
            self._has_outside_text |= start > at and self._open is None
            if end is None:
                self._held, self.position = text[start:], self.position + start
                return spans
            add(opened or current, Role.OPENING if opened else Role.CLOSING, start, end)
            self._open, at = opened, end

    def _next_delimiter(self, text: str, at: int, is_last: bool) -> tuple[int, int | None, Region | None]:
        """The next delimiter's start and end, and the region that it opens. With no end, the start is of what to hold.

        The earliest delimiter wins, and of those the longest.
        """
        undecided, found = len(text), []
        for delimiter, opened in self._watched():
            find = delimiter.pattern.match if opened and opened.only_leads else delimiter.pattern.search
            match = find(text, at, partial=not is_last)
            if match is None:
                continue
            if match.partial or (delimiter.may_grow and match.end() == len(text) and not is_last):
                undecided = min(undecided, match.start())
            elif match.end() > at or (opened and not self._closes_at(opened, text, at)) or self._open:
                found.append((match.start(), match.end(), opened))
        first = min(found, key=lambda each: (each[0], -each[1]), default=None)
        return first if first and (is_last or first[0] < undecided) else (undecided, None, None)

    def _watched(self) -> Iterable[tuple[Delimiter, Region | None]]:
        for region in () if self._open else self.regions:
            if not (region.only_leads and self._has_outside_text):
                yield from ((opening, region) for opening in region.openings)
        yield from ((closing, None) for closing in (self._open or self.outside).closings)

    @staticmethod
    def _closes_at(region: Region, text: str, at: int) -> bool:
        """Whether the region would be empty, delimiters and all, and so would open here again and again."""
        matches = (closing.pattern.match(text, at) for closing in region.closings)
        return any(match and match.end() == at for match in matches)
