"""Where a model's thinking ends and its answer begins, for the stop strings, which apply only to the answer."""

from dataclasses import dataclass, replace
from typing import Self

from tprank.frontend.chat.layout import CALLS, CONTENT, REASONING
from tprank.frontend.chat.splitter import Role, Splitter
from tprank.frontend.detokenizer import Detokenizer


@dataclass
class ThinkingLookahead:
    """The `Lookahead` of a chat's text. It reads each token first, with the markers that the text may lack."""

    stops: frozenset[str]
    _text: Detokenizer  # with no stop strings
    _splitter: Splitter
    has_begun: bool = False
    _start: int | None = None  # of the answer, or of white space that will be its start unless thinking follows
    _has_thought: bool = False

    @property
    def tail(self) -> int:
        return self._text.length - (max(self._splitter.position, 0) if self._start is None else self._start)

    def push(self, token: int) -> None:
        self._text.push(token)
        self._read(is_last=False)

    def close(self) -> None:
        self._text.close()
        self._read(is_last=True)

    def fork(self) -> Self:
        return replace(self, _text=self._text.fork(), _splitter=self._splitter.fork())

    def _read(self, is_last: bool) -> None:
        written = self._text.take()
        for region, role, start, text in () if self.has_begun else self._splitter.push(written, is_last=is_last):
            if region == REASONING:
                self._start, self._has_thought = None, True
            elif region == CALLS or (region == CONTENT and role is Role.TEXT):
                kept = text.lstrip() if self._has_thought else text
                if self._start is None and kept:
                    self._start = start + len(text) - len(kept)
                if kept.strip():
                    self.has_begun = True
                    return
        self.has_begun |= is_last and self._start is not None
