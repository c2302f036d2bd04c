"""Escaping of special tokens, so that a name such as <|im_start|> that a user typed is tokenised as plain text.

A name is escaped by putting a lone surrogate in place of its first character. No request can hold one, since its
strings are UTF-8. Escaped text keeps its length, so it goes through a chat template, and is cut, like any other.
"""

from collections.abc import Iterable
from typing import Any, Self

_FIRST_SURROGATE = 0xD800


class Escapes:
    """The token names to escape, and the mark that stands for each one's first character."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = sorted(filter(None, set(names)), key=lambda name: (-len(name), name))
        initials = sorted({name[0] for name in self.names})
        self._marks = {initial: chr(_FIRST_SURROGATE + index) for index, initial in enumerate(initials)}
        self._prefixes = {name[:length] for name in self.names for length in range(1, len(name))}

    def escape(self, text: str) -> str:
        """The text with every name escaped, and so too a name's start at its end, which the next text could finish."""
        if not any(initial in text for initial in self._marks):
            return text
        for name in self.names:
            text = self.escape_name(text, name)
        end = len(text.rstrip())
        for start in range(max(0, end - len(self.names[0])), end):
            if text[start:end] in self._prefixes:
                text = text[:start] + self._escaped(text[start:])
        return text

    def escape_name(self, text: str, name: str) -> str:
        while name in text:  # a name may overlap itself
            text = text.replace(name, self._escaped(name))
        return text

    def _escaped(self, name: str) -> str:
        return self._marks[name[0]] + name[1:]

    def occur_in(self, text: str) -> bool:
        return any(mark in text for mark in self._marks.values())

    def unescape(self, text: str) -> str:
        for initial, mark in self._marks.items():
            text = text.replace(mark, initial)
        return text

    def restore_marks(self, text: str, source: object) -> str:
        """The text with the marks that `repr` or JSON spelled as `\\ud800`, unless its `source` has that spelling."""
        for mark in self._marks.values():
            if (spelled := ascii(mark)[1:-1]) in text and spelled not in repr(source):
                text = text.replace(spelled, mark)
        return text


class EscapedText(str):
    """A text in which one of the `escapes`' names is a token only where it stands unescaped and exactly spelled."""

    escapes: Escapes

    @classmethod
    def of(cls, text: str, escapes: Escapes) -> Self:
        escaped = cls(text)
        escaped.escapes = escapes
        return escaped

    def __getitem__(self, key: Any) -> Self:
        return self.of(super().__getitem__(key), self.escapes)
