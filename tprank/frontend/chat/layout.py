"""Where an answer's reasoning, content and calls begin and end, and how the calls are read.

A format or a model describes them as the fields of a response template of transformers'. We split the text ourselves,
and transformers parses each call once it is whole.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from tprank.frontend.chat.formats import THINK, CallFormat, Field, ReasoningFormat
from tprank.frontend.chat.splitter import Delimiter, Region, Role, Span, Splitter
from tprank.protocol.chat import REASONING_KEYS
from tprank.protocol.schemas import types_of
from tprank.protocol.tools import Function, function_of

CONTENT, REASONING, CALLS = "content", "reasoning", "tool_calls"

_SELF_CLOSING = ("json", "python-call-list")  # contents that can't be read unless they are whole
_ODD_KEY = re.compile(r'<\|"\|>.*?<\|"\|>|"(?:\\.|[^"\\])*"|(?<=[{,])(\w*[-.$@][-.$@\w]*)(?=:)', re.DOTALL)
_PYTHON_STRING = re.compile(r"""(['"])(?:\\.|(?!\1)[^\\])*+\1""", re.DOTALL)
_LINE_BREAKS = str.maketrans({"\n": r"\n", "\r": r"\r"})
_LEADING_SPACE = r"\s{0,16}"


class WrittenCall(NamedTuple):
    """The text of a call, or of a list of them, with its delimiters."""

    field: Field
    start: int
    text: str
    is_closed: bool
    is_blank: bool  # between its delimiters

    def read(self, functions: Iterable[Function]) -> Any:
        """The call or calls as transformers reads them; None if it can't."""
        text, tools = self.text, None
        if self.field.get("content") not in _SELF_CLOSING:
            if not self.is_closed:
                return None
            tools = [_typed(function, text) for function in functions]
        if self.field.get("content_args", {}).get("unquoted_keys"):  # transformers quotes only words
            text = _ODD_KEY.sub(lambda found: f'"{found[1]}"' if found[1] else found[0], text)
        if self.field.get("content") == "python-call-list":  # LFM2.5 breaks lines inside a string
            text = _PYTHON_STRING.sub(lambda found: found[0].translate(_LINE_BREAKS), text)
        call = _parsed(text, {key: value for key, value in self.field.items() if key not in ("repeats", "join")}, tools)
        if self.field.get("content") == "xml-inline":
            _read_python_values(call, tools or [])
        return call


@dataclass(frozen=True)
class AnswerLayout:
    fields: dict[str, Field]  # all but those of the calls
    call_fields: tuple[Field, ...] = ()
    call_openings: tuple[Delimiter, ...] = ()  # of the first call, or of the section that has them all
    anchors: tuple[Delimiter, ...] = ()  # the answer's turn begins after the last of these in the prompt
    markup: tuple[Delimiter, ...] = ()  # it is no part of the content

    @classmethod
    def of(cls, reasoning: ReasoningFormat | None, calls: CallFormat | None) -> Self:
        fields: dict[str, Field] = {CONTENT: Field()} | ({REASONING: reasoning.field} if reasoning else {})
        literals = [reasoning.then, reasoning.answer, *reasoning.markup] if reasoning else []
        markup = [Delimiter.matching(reasoning.header)] if reasoning and reasoning.header else []
        if calls and calls.last.startswith("<"):
            literals.append(calls.last)
        markup += map(Delimiter.literal, filter(None, literals))
        if calls is None:
            return cls(fields, markup=tuple(markup))
        openings = tuple(map(Delimiter.literal, calls.openings or ["<tool_call>"]))
        return cls(fields, calls.fields, openings, markup=tuple(markup))

    @classmethod
    def given(cls, template: dict[str, Any]) -> Self:
        """The layout of a model's own response template. Raises ValueError."""
        from transformers.utils.chat_parsing import ResponseParser

        ResponseParser(template, prefix="")
        fields = dict(template["fields"])
        calls = fields.pop(CALLS, {})
        openings = _delimiters(calls, "open")
        return cls(fields, (calls,) if openings else (), openings, _delimiters(template, "start_anchor"))

    @property
    def reasoning(self) -> ReasoningFormat | None:
        """The reasoning's format, if that lies between two fixed texts."""
        for name in REASONING_KEYS:
            match self.fields.get(name):
                case {"open": str(opening), "close": str(closing)}:
                    return ReasoningFormat(opening, closing)
        return None

    def with_reasoning(self, form: ReasoningFormat | None) -> Self:
        """This layout with a field for the model's reasoning, if it had none."""
        if form is None or self.fields.keys() & REASONING_KEYS:
            return self
        return replace(self, fields=self.fields | {REASONING: form.field})

    def with_calls_of(self, other: "AnswerLayout") -> Self:
        return replace(self, call_fields=other.call_fields, call_openings=other.call_openings, markup=other.markup)

    def splitter(self, prompt: str) -> Splitter:
        """A splitter for the answer that follows this text. The first call's region takes the rest of the answer."""
        start = max((match.end() for anchor in self.anchors for match in anchor.pattern.finditer(prompt)), default=0)
        regions, outside = self._regions
        return Splitter((*regions, Region(CALLS, self.call_openings)), outside).primed(prompt[start:])

    def parts(self, text: str, start: int) -> Iterator[Span | WrittenCall]:
        """The calls in an answer's end, which begins with one at `start`, and the spans between them."""
        fields = {f"{CALLS} {number}": field for number, field in enumerate(self.call_fields)}
        regions, outside = self._regions
        regions = tuple(region for region in regions if not region.only_leads)
        regions += tuple(_region(name, field) for name, field in fields.items())
        call: WrittenCall | None = None
        for span in Splitter(regions, outside, start).push(text, is_last=True):
            if span.region not in fields:
                yield span
            elif call is None:
                call = WrittenCall(fields[span.region], span.start, span.text, is_closed=False, is_blank=True)
            elif span.role is Role.TEXT:
                call = call._replace(text=call.text + span.text, is_blank=span.text.isspace())
            else:
                yield call._replace(text=call.text + span.text, is_closed=True)
                call = None
        if call:
            yield call

    @cached_property
    def _regions(self) -> tuple[tuple[Region, ...], Region]:
        """The regions but for calls, and the one outside them. If no field is for that, its text is dropped."""
        regions, outside = [], Region("")
        for name, field in self.fields.items():
            region = _region(REASONING if name in REASONING_KEYS else name, field)
            if field == THINK.field:  # answers quote this tag, so it counts only at their start
                region = region._replace(openings=(_leading(THINK.opening),), only_leads=True)
            if region.name == REASONING and isinstance(closing := field.get("close"), str):
                # A model that skips its thinking may write just the closing.
                regions.append(Region(REASONING, (_leading(closing),), (Delimiter.literal(""),), only_leads=True))
            if region.openings:
                regions.append(region)
            else:
                outside = region
        return tuple(regions), outside._replace(closings=outside.closings + self.markup)


def _leading(text: str) -> Delimiter:
    return Delimiter.matching(_LEADING_SPACE + re.escape(text))


def _parsed(text: str, field: Field, tools: list[Any] | None = None) -> Any:
    """What transformers makes of a text that is one such field; None if it can't read that."""
    from transformers.utils.chat_parsing import parse_response  # late, so that weights load during the import

    template = {"start_anchor_pattern": r"\A", "fields": {CALLS: field}}
    try:
        return parse_response(text, template, prefix="", tools=tools).get(CALLS, [])
    except (LookupError, RecursionError, ValueError):
        return None


def _read_python_values(call: Any, tools: list[dict[str, Any]]) -> None:
    """Parse the arguments that must be no strings, yet were no JSON. Qwen3-Coder spells lists as Python does."""
    function = function_of(call) or {}
    arguments = function.get("arguments")
    tool = next((tool for tool in tools if tool["name"] == function.get("name")), None)
    if tool is None or not isinstance(arguments, dict):
        return
    for name, schema in tool["parameters"]["properties"].items():
        if isinstance(text := arguments.get(name), str) and "string" not in schema["type"]:
            match _parsed(f"[f(value={text})]", {"content": "python-call-list"}):
                case [{"arguments": {"value": list() | dict() as value}}]:
                    arguments[name] = value


def _region(name: str, field: Field) -> Region:
    return Region(name, _delimiters(field, "open"), _delimiters(field, "close"))


def _delimiters(field: Field, key: str) -> tuple[Delimiter, ...]:
    """The delimiters that a response template gives as a text, as several, or as a regular expression."""
    if pattern := field.get(f"{key}_pattern"):
        return (Delimiter.matching(pattern),)
    literals = field.get(key, ())
    return tuple(map(Delimiter.literal, [literals] if isinstance(literals, str) else literals))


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
