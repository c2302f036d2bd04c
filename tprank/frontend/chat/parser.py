"""An answer's text as reasoning, content and tool calls, by transformers' `ResponseParser`.

What has been released depends only on the text so far, however that was cut, so a resumed stream goes on alike.
"""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from tprank.frontend.chat.formats import THINK, CallFormat, Field, ReasoningFormat, pattern_of
from tprank.frontend.json_schema import types_of
from tprank.protocol.tools import Function, function_of

_CALLS = "tool_calls"
_REASONING = ("reasoning", "reasoning_content", "thinking")
_SELF_CLOSING = ("json", "python-call-list")  # contents that can't be read unless they are whole
_AT_START = r"\G\s{0,16}"
_ODD_KEY = re.compile(r'<\|"\|>.*?<\|"\|>|"(?:\\.|[^"\\])*"|(?<=[{,])(\w*[-.$@][-.$@\w]*)(?=:)', re.DOTALL)
_GAP = re.compile(r"[\s;]*")


class Call(NamedTuple):
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Layout:
    """Where an answer's parts begin and end: a response template, whose fields for calls begin with "tool_calls"."""

    template: dict[str, Any]
    calls_opening: str | None  # a regular expression

    @classmethod
    def of(cls, reasoning: ReasoningFormat | None, calls: CallFormat | None) -> Self:
        markup = [reasoning.then, reasoning.answer, *reasoning.markup] if reasoning else []
        fields = {"reasoning": reasoning.field} if reasoning else {}
        opening = None
        if calls:
            fields |= {f"{_CALLS} {number}": field for number, field in enumerate(calls.fields)}
            markup += [calls.last] if calls.last.startswith("<") else []
            opening = "|".join(map(re.escape, calls.openings or ["<tool_call>"]))
        fields["content"] = {"close": ends} if (ends := list(filter(None, markup))) else {}
        return cls({"start_anchor_pattern": r"\A", "fields": fields}, opening)

    @classmethod
    def given(cls, template: dict[str, Any]) -> Self:
        """From a model's own response template. Raises ValueError."""
        load_response_template(template)
        calls = template["fields"].get(_CALLS)
        return cls(template, calls and pattern_of(calls, "open"))

    @property
    def reasoning(self) -> ReasoningFormat | None:
        """If its reasoning lies between two fixed texts."""
        for name in _REASONING:
            match self.template["fields"].get(name):
                case {"open": str(opening), "close": str(closing)}:
                    return ReasoningFormat(opening, closing)
        return None

    def with_reasoning(self, form: ReasoningFormat | None) -> Self:
        """With a field for the model's reasoning, if it had none."""
        fields = self.template["fields"]
        if form is None or fields.keys() & _REASONING:
            return self
        return replace(self, template=self.template | {"fields": fields | {"reasoning": form.field}})

    @cached_property
    def whole(self) -> ResponseTemplate:
        return load_response_template(self.template)

    @cached_property
    def streaming(self) -> ResponseTemplate:
        """The same but that all is plain text, and that the first call takes the rest of the answer."""
        ends = ("open", "open_pattern", "close", "close_pattern")
        fields: dict[str, Field] = {
            name: {end: field[end] for end in ends if end in field}
            for name, field in self.template["fields"].items()
            if not name.startswith(_CALLS)
        }
        if fields.get("reasoning") == THINK.field:  # answers quote this tag, so it counts only at their start
            fields["reasoning"] = {"open_pattern": _AT_START + THINK.opening, "close": THINK.closing}
        fields |= {_CALLS: {"open_pattern": f"(?={self.calls_opening})"}} if self.calls_opening else {}
        plain = {name: field | {"transform": "{content}"} for name, field in fields.items()}
        return load_response_template(self.template | {"fields": plain, "defaults": {}})

    def read(self, text: str, functions: Iterable[Function]) -> list[dict[str, Any]]:
        """A whole text's events. A last call that isn't whole is content. Raises ValueError or LookupError."""
        fields = self.whole.fields
        is_tagged = any(field.content not in _SELF_CLOSING for name, field in fields.items() if _CALLS in name)
        if any(field.content_args.get("unquoted_keys") for field in fields.values()):  # transformers quotes only words
            text = _ODD_KEY.sub(lambda found: f'"{found[1]}"' if found[1] else found[0], text)
        parser = _Reader(self.whole, "", tools=[_typed(each, text) for each in functions] if is_tagged else None)
        events = parser.feed(f"{text} ")  # a pattern at the very end might yet grow
        unread = {"type": "region_chunk", "field": "content", "text": text[parser.opened_at :]}
        try:
            last = parser.finalize()[1]
        except ValueError:
            return [*events, unread]
        closed = [each["field"] for each in last if "value" in each and _CALLS in each["field"]]
        return events + (last if all(fields[name].content in _SELF_CLOSING for name in closed) else [unread])


def _typed(function: Function, text: str) -> dict[str, Any]:
    """A tool from which transformers can tell the types of the arguments in `text`, where all are written as text."""
    properties = function.parameters.get("properties")
    named = properties.items() if isinstance(properties, dict) and function.name in text else ()
    types = {
        name: {"type": sorted(types_of(schema, function.parameters) or ("array", "object"))}
        for name, schema in named
        if name in text
    }
    return {"name": function.name, "parameters": {"properties": types}}


class _Reader(ResponseParser):
    """A parser that tells where its last region began."""

    opened_at = 0

    def _open_explicit(self, events: list[dict[str, Any]], field: Any, m: Any) -> None:
        self.opened_at = m.start()
        super()._open_explicit(events, field, m)


class _Scanner(ResponseParser):
    """A parser that forgets what it has passed on. Its parent copies all of that at each step."""

    _has_content = False

    def _accumulate(self, events: list[dict[str, Any]], text: str) -> None:
        self._has_content |= self._current == self._implicit_name
        super()._accumulate(events, text)

    def _watchlist(self) -> list[tuple[str, Any]]:
        def is_past(side: str, field: Any) -> bool:
            return self._has_content and side == "open" and field.open_re.pattern.startswith(_AT_START)

        return [each for each in super()._watchlist() if not is_past(*each)]

    def feed(self, text: Any) -> list[dict[str, Any]]:
        events = super().feed(text)
        self._buffer, self._pos, self._body = self._buffer[self._pos :], 0, ""
        return events


class _Part:
    """Reasoning or content as it is released. White space waits until it is known to be inside the text."""

    def __init__(self, strips_start: bool, gap: str | None) -> None:
        """`gap` has the characters to strip; by default, all white space."""
        self.strips_start, self.has_begun, self._gap = strips_start, False, gap
        self._released: list[str] = []
        self._space: list[str] = []

    def add(self, text: str) -> None:
        if body := text.rstrip():
            first = "".join(self._space) + body
            self._released.append(first.lstrip(self._gap) if self.strips_start and not self.has_begun else first)
            self._space, self.has_begun = [], True
        self._space.append(text[len(body) :])

    def release_space(self) -> None:
        self._released += self._space if self.has_begun or not self.strips_start else []

    def take(self) -> str:
        text, self._released = "".join(self._released), []
        return text


class AnswerParser:
    """One choice's parser. Reasoning and content come as they are written; calls, and what follows one, at the end.

    With `takes_bare` an answer that is just the JSON of calls counts too, if it begins with one of `heads`. With
    `is_held`, a grammar decides all that follows the content's first character, so nothing there is markup.
    """

    def __init__(
        self,
        layout: Layout,
        prefix: str,
        functions: tuple[Function, ...],
        *,
        takes_bare: bool,
        is_held: bool,
        heads: tuple[str, ...] = ("",),
    ) -> None:
        self._layout, self._functions, self._heads = layout, functions, heads
        self._takes_bare, self._is_held = takes_bare and bool(functions), is_held
        self._scanner = _Scanner(layout.streaming, prefix)
        self._content, self._reasoning = _Part(False, "\n" if is_held else None), _Part(True, None)
        self._bare: list[str] | None = None  # content that may be calls
        self._rest: list[str] = []  # from the first call on
        self._is_plain = False  # all that follows is content
        self.is_thinking = False

    def push(self, text: str) -> None:
        pieces = iter(text if self._is_held else [text])  # a character at a time, to stop at the first of the content
        while not self._is_plain and (piece := next(pieces, "")):
            self._route(self._scanner.feed(piece))
            self._is_plain = self._is_held and (self._content.has_begun or self._bare is not None)
            if self._is_plain:
                self._route(self._scanner.finalize()[1])
        if self._is_plain:
            self._add_content("".join(pieces))

    def close(self) -> list[Call]:
        """The calls. Unless all are of known functions there are none, and their text is content."""
        if not self._is_plain:
            self._route(self._scanner.finalize()[1])
        bare, rest = "".join(self._bare or ()), "".join(self._rest)
        self._bare, self._takes_bare = None, False
        if (
            bare
            and bare.lstrip("\n").startswith(self._heads)
            and not rest
            and (calls := self._checked(_json_values(bare)))
        ):
            return calls
        self._content.add(bare)
        try:
            events = self._layout.read(rest, self._functions) if rest else []
        except (LookupError, RecursionError, ValueError):
            events = []
        if calls := self._checked(each["value"] for each in events if "value" in each and _CALLS in each["field"]):
            self._route(each for each in events if _CALLS not in each["field"])
            return calls
        self._content.add(rest)
        self._content.release_space()
        return []

    def take(self) -> tuple[str, str]:
        """The content and the reasoning released since the last call."""
        return self._content.take(), self._reasoning.take()

    def _route(self, events: Iterable[dict[str, Any]]) -> None:
        for event in events:
            field, text = event["field"], event.get("text", "")
            if field in _REASONING:
                self._content.strips_start, self.is_thinking = True, event["type"] != "region_close"
                self._reasoning.add(text)
            elif field == _CALLS:
                self._rest.append(text)
            elif field == "content":
                self._add_content(text)

    def _add_content(self, text: str) -> None:
        if self._bare is None and self._takes_bare and not self._content.has_begun and text.lstrip()[:1] in ("{", "["):
            self._bare = []
        if self._bare is None:
            self._content.add(text)
        else:
            self._bare.append(text)

    def _checked(self, values: Iterable[Any]) -> list[Call]:
        names, calls = {function.name for function in self._functions}, []
        try:
            for value in values:
                for function in map(function_of, value if isinstance(value, list) else [value]):
                    arguments = function and function.get("arguments", function.get("parameters"))
                    if not (function and function["name"] in names and isinstance(arguments, dict)):
                        return []
                    text = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
                    calls.append(Call(function["name"], text.encode().decode()))  # JSON can spell a lone surrogate
        except (RecursionError, ValueError):
            return []
        return calls


def _json_values(text: str) -> Iterator[Any]:
    """Those of a text that has nothing else, but for semicolons between them. Raises ValueError."""
    end = 0
    while (gap := _GAP.match(text, end)) and gap.end() < len(text):
        value, end = json.JSONDecoder().raw_decode(text, gap.end())
        yield value
