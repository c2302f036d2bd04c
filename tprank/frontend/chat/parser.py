"""An answer's text as reasoning, content and tool calls.

What has been released depends only on the text so far, so a resumed stream goes on alike.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tprank.frontend.chat.layout import CALLS, CONTENT, REASONING, AnswerLayout, WrittenCall
from tprank.frontend.chat.splitter import Role, Span, Splitter
from tprank.protocol.tools import Function, function_of, parse_arguments

_GAP = re.compile(r"[\s;]*")
_OF_A_CALL = {"name", "type", "id"}


class ParsedCall(NamedTuple):
    name: str
    arguments: str  # JSON


class Stretch(NamedTuple):
    start: int  # in the answer's text
    text: str

    @property
    def end(self) -> int:
        return self.start + len(self.text)


def text_of(stretches: Iterable[Stretch]) -> str:
    return "".join(stretch.text for stretch in stretches)


class _Part:
    """Reasoning or content as it is released. White space waits until it is known to be inside the text."""

    def __init__(self, strips_start: bool, gap: str | None) -> None:
        """`gap` has the characters to strip; by default, all white space."""
        self.strips_start, self.has_begun, self._gap = strips_start, False, gap
        self.released: list[Stretch] = []
        self.space: list[Stretch] = []

    def add(self, start: int, text: str) -> None:
        if body := text.rstrip():
            stretches, self.space = [*self.space, Stretch(start, body)], []
            self.released += self._stripped(stretches) if self.strips_start and not self.has_begun else stretches
            self.has_begun = True
        if len(body) < len(text):
            self.space.append(Stretch(start + len(body), text[len(body) :]))

    def release_space(self) -> None:
        self.released += self.space if self.has_begun or not self.strips_start else []

    def take(self) -> list[Stretch]:
        released, self.released = self.released, []
        return released

    def _stripped(self, stretches: list[Stretch]) -> list[Stretch]:
        for number, stretch in enumerate(stretches):
            if text := stretch.text.lstrip(self._gap):
                return [Stretch(stretch.end - len(text), text), *stretches[number + 1 :]]
        return []


class AnswerParser:
    """One choice's parser. Reasoning and content come as they are written; calls, and what follows one, at the end.

    The first of the `layouts` that can read the calls does. With `takes_bare` an answer that is just the JSON of calls
    counts too, if it begins with one of `heads`. With `is_held`, a grammar decides all that follows the content's first
    character, so nothing there is markup.
    """

    def __init__(
        self,
        splitter: Splitter,
        layouts: tuple[AnswerLayout, ...],
        functions: tuple[Function, ...],
        *,
        takes_bare: bool,
        is_held: bool,
        heads: tuple[str, ...] = ("",),
    ) -> None:
        self._splitter, self._layouts, self._functions, self._heads = splitter.fork(), layouts, functions, heads
        self._takes_bare, self._is_held = takes_bare and bool(functions), is_held
        self._content, self._reasoning = _Part(False, "\n" if is_held else None), _Part(True, None)
        self._bare: list[Stretch] = []  # content that may be calls
        self._rest: list[Stretch] = []  # from the first call on
        self._is_plain = False  # all that follows is content
        self._length = 0
        self.is_thinking = False

    @property
    def decided(self) -> int:
        """The length of the answer's start in which no further text can turn out to be content."""
        waiting = self._content.space[:1] + self._bare[:1] + self._rest[:1]
        return min([self._length if self._is_plain else self._splitter.position, *(each.start for each in waiting)])

    @property
    def content_end(self) -> int:
        """Where the content that `take` would give ends in the answer; 0 if there is none."""
        return self._content.released[-1].end if self._content.released else 0

    def push(self, text: str) -> None:
        pieces = iter(text if self._is_held else [text])  # a character at a time, to stop at the first of the content
        while not self._is_plain and (piece := next(pieces, "")):
            self._route(self._splitter.push(piece))
            self._is_plain = self._is_held and (self._content.has_begun or bool(self._bare))
            if self._is_plain:
                self._route(self._splitter.push("", is_last=True))
        self._length += len(text)
        if plain := "".join(pieces):
            self._add_content(self._length - len(plain), plain)

    def close(self, is_whole: bool = True) -> list[ParsedCall]:
        """The calls. Unless all are of known functions there are none, and their text is content.

        An answer `is_whole` if the model ended it, and no limit or stop string did.
        """
        if not self._is_plain:
            self._route(self._splitter.push("", is_last=True))
        bare, rest = self._bare, self._rest
        self._bare, self._rest, self._takes_bare = [], [], False
        if bare and not rest and (calls := self._bare_calls(text_of(bare))):
            return calls
        for stretch in bare:
            self._content.add(*stretch)
        for layout in self._layouts if rest else ():
            if (read := self._read(layout.parts(text_of(rest), rest[0].start), is_whole)) is not None:
                calls, spans = read
                self._route(spans)
                return calls
        for stretch in rest:
            self._content.add(*stretch)
        self._content.release_space()
        return []

    def take(self) -> tuple[list[Stretch], str]:
        """The content and the reasoning released since the last call."""
        return self._content.take(), text_of(self._reasoning.take())

    def _route(self, spans: Iterable[Span]) -> None:
        for region, role, start, text in spans:
            if region == CALLS:
                self._rest.append(Stretch(start, text))
            elif region == REASONING:
                self._content.strips_start, self.is_thinking = True, role is not Role.CLOSING
                self._reasoning.add(start, text if role is Role.TEXT else "")
            elif region == CONTENT and role is Role.TEXT:
                self._add_content(start, text)

    def _add_content(self, start: int, text: str) -> None:
        if self._bare or (self._takes_bare and not self._content.has_begun and text.lstrip().startswith(("{", "["))):
            self._bare.append(Stretch(start, text))
        else:
            self._content.add(start, text)

    def _bare_calls(self, text: str) -> list[ParsedCall] | None:
        try:
            return self._checked(list(_json_values(text))) if text.lstrip("\n").startswith(self._heads) else None
        except (RecursionError, ValueError):
            return None

    def _read(self, parts: Iterable[Span | WrittenCall], is_whole: bool) -> tuple[list[ParsedCall], list[Span]] | None:
        """The calls and the other spans; None if there is a bad call, or no call. A last one that is cut is content."""
        calls, spans, has_read = list[ParsedCall](), [], False
        for part in parts:
            if isinstance(part, Span):
                spans.append(part)
                continue
            is_cut = part.is_blank and not (part.is_closed or is_whole)  # its arguments may have been about to come
            found = None if is_cut else self._checked([part.read(self._functions)])
            if found is not None:
                calls, has_read = calls + found, True
            elif part.is_closed:
                return None
            else:
                spans.append(Span(CONTENT, Role.TEXT, part.start, part.text))
        return (calls, spans) if has_read else None

    def _checked(self, values: Iterable[Any]) -> list[ParsedCall] | None:
        """The calls in these values, each of which is a call or a list of them; None unless all are good."""
        names, calls = {function.name for function in self._functions}, []
        for function in (function_of(call) for value in values for call in _listed(value)):
            if function is None or function["name"] not in names:
                return None
            given = function.get("arguments", function.get("parameters"))
            has_stray_fields = not function.keys() & {"arguments", "parameters"} and function.keys() - _OF_A_CALL
            if has_stray_fields or not isinstance(arguments := parse_arguments(given), dict):
                return None
            try:
                text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                calls.append(ParsedCall(function["name"], text.encode().decode()))  # JSON can spell a lone surrogate
            except (RecursionError, ValueError):
                return None
        return calls


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _json_values(text: str) -> Iterator[Any]:
    """Those of a text that has nothing else, but for semicolons between them. Raises ValueError."""
    end = 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        value, end = json.JSONDecoder().raw_decode(text, gap.end())
        yield value
