"""How families of models write their reasoning and their tool calls. Each is as the family's chat template has it.

One description serves three ends: to parse an answer, to hold it to a grammar, and to spell out earlier calls.
"""

import json
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

Field = dict[str, Any]
"""Of a response template of transformers'."""


class ReasoningFormat(NamedTuple):
    opening: str
    closing: str
    then: str = ""  # what comes between the closing and the next part
    answer: str = ""  # what opens the content
    markup: tuple[str, ...] = ()  # what else is no part of the content

    @property
    def field(self) -> Field:
        return {"open": self.opening, "close": self.closing}


class Tags(NamedTuple):
    """What stands round an argument that is written as bare text."""

    before_key: str
    before_value: str
    after_value: str


@dataclass(frozen=True, eq=False)
class CallFormat:
    """An answer's calls: opening + first + between.join(before + arguments + after) + last."""

    name: str
    openings: tuple[str, ...]  # the usual one first; none if the calls are the whole answer
    before: str  # with %s for the function's name
    after: str
    between: str | None  # None if a turn has one call
    fields: tuple[Field, ...]
    first: str = ""
    last: str = ""
    tags: Tags | None = None  # otherwise the arguments are JSON
    markup: tuple[str, ...] = ()  # further tokens that parsing needs to see

    def spell(self, calls: list[tuple[str, str]]) -> str:
        """Calls as the model would write them, from each one's name and JSON arguments."""
        form = HERMES if self.tags else self
        written = (form.head(name) + arguments + form.after for name, arguments in calls)
        return "".join(form.openings[:1]) + form.first + (form.between or "\n").join(written) + form.last

    def head(self, name: str) -> str:
        return self.before % (json.dumps(name, ensure_ascii=False)[1:-1] if '"%s"' in self.before else name)


_STRING = r'"(?:\\.|[^"\\])*+"|[^"]'
_CONTAINER = r'[\[{](?>"(?:\\.|[^"\\\n])*+"|[^"<])*?[\]}]'  # JSON, whose strings may hold a closing tag


def _json(opening: str, closing: str, step: str = _STRING) -> Field:
    """A call, or a list of them, that is JSON with the name inside.

    A closing within an argument doesn't count: `step` takes one character, or a whole argument.
    """
    return {"open_pattern": opening, "close_pattern": rf"\G(?>{step})*?\K{closing}", "content": "json", "repeats": True}


def _named(opening: str, closing: str, step: str = _STRING, **arguments: Any) -> Field:
    """A call whose opening has the group `name`."""
    named = {"function": {"name": "{name}", "arguments": "{content}"}}
    return _json(opening, closing, step) | {"content_args": arguments, "transform": named}


def _tagged(opening: str, start: str, argument: str) -> Field:
    """A call whose arguments are each between tags that begin with `start`."""
    argument = argument.replace("VALUE", rf"(?P<value>{_CONTAINER}|.*?)")
    step = rf"{re.sub(r'[?]P<[a-z]+>', '?:', argument)}|(?!{start})."
    return _named(opening, "</tool_call>", step, tag_pattern=argument) | {"content": "xml-inline"}


def _deepseek(name: str) -> str:
    return "<{0}tool{1}{2}{0}>".format("\N{FULLWIDTH VERTICAL LINE}", _BLOCK, name.replace(" ", _BLOCK))


_BLOCK = "\N{LOWER ONE EIGHTH BLOCK}"
_CALLS_BEGIN, _CALL_BEGIN, _SEP, _CALL_END, _CALLS_END = map(
    _deepseek, ("calls begin", "call begin", "sep", "call end", "calls end")
)
_JSON_HEAD = '{"name": "%s", "arguments": '
_TAGGED_JSON = _json(r"<tool_call>(?=\s*[\[{])", "</tool_call>")
_MISTRAL_CALL = r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]"
_MISTRAL_NEXT = r"(?=\[TOOL_CALLS\])"
_MISTRAL = (_json(r"\[TOOL_CALLS\](?=\s*\[)", _MISTRAL_NEXT), _named(_MISTRAL_CALL, _MISTRAL_NEXT))
_DEEPSEEK_CALL = rf"(?:{_CALLS_BEGIN})?{_CALL_BEGIN}"
_DEEPSEEK = (
    _named(rf"{_DEEPSEEK_CALL}function{_SEP}(?P<name>[^\s{{]+)\s*```json", f"```{_CALL_END}"),
    _named(rf"{_DEEPSEEK_CALL}(?P<name>[^\s<]+){_SEP}(?=\s*\{{)", _CALL_END),
)
_GEMMA_QUOTE = '<|"|>'

HERMES = CallFormat("hermes", ("<tool_call>",), f"\n{_JSON_HEAD}", "}\n</tool_call>", "\n<tool_call>", (_TAGGED_JSON,))
BARE = CallFormat("llama3", (), '{"name": "%s", "parameters": ', "}", None, (_TAGGED_JSON,))

CALL_FORMATS = (
    HERMES,
    CallFormat(
        "qwen_xml",
        openings=("<tool_call>",),
        before="\n<function=%s>\n",
        after="</function>\n</tool_call>",
        between="\n<tool_call>",
        tags=Tags("<parameter=", ">\n", "\n</parameter>\n"),
        fields=(
            _TAGGED_JSON,
            _tagged(
                r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
                "<parameter=",
                r"<parameter=(?P<key>[^>\n]+)>\n?VALUE\n?</parameter>",
            ),
        ),
    ),
    CallFormat(
        "glm",
        openings=("<tool_call>",),
        before="%s",
        after="</tool_call>",
        between="<tool_call>",
        tags=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
        fields=(
            _TAGGED_JSON,
            _tagged(
                r"<tool_call>\s*(?P<name>[^\s<\[{][^\s<]*)(?=\s*<(?:arg_key>|/tool_call>))",
                "<arg_key>",
                r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>VALUE</arg_value>",
            ),
        ),
    ),
    CallFormat(
        "granite",
        openings=("<|tool_call|>", "<tool_call>"),
        first="[",
        before=_JSON_HEAD,
        after="}",
        between=", ",
        last="]",
        fields=(_json(r"<\|tool_call\|>", r"(?=<\|tool_call\|>)"), _TAGGED_JSON),
    ),
    CallFormat("mistral", ("[TOOL_CALLS]",), "%s[ARGS]", "", "[TOOL_CALLS]", _MISTRAL, markup=("[CALL_ID]",)),
    CallFormat("mistral_list", ("[TOOL_CALLS]",), _JSON_HEAD, "}", ", ", _MISTRAL, first="[", last="]"),
    CallFormat(
        "gemma4",
        openings=("<|tool_call>",),
        before="call:%s",
        after="<tool_call|>",
        between="<|tool_call>",
        markup=(_GEMMA_QUOTE,),
        fields=(
            _named(
                r"<\|tool_call>call:(?P<name>[^\s{]+)(?=\s*\{)",
                re.escape("<tool_call|>"),
                rf"{re.escape(_GEMMA_QUOTE)}.*?{re.escape(_GEMMA_QUOTE)}|{_STRING}",
                unquoted_keys=True,
                string_delims=[[_GEMMA_QUOTE, _GEMMA_QUOTE]],
            ),
        ),
    ),
    CallFormat(
        "gpt_oss",
        openings=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", " to=functions."),
        before="%s <|constrain|>json<|message|>",
        after="",
        between=None,
        fields=(_named(r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[^\s<]+).*?<\|message\|>", r"<\|call\|>"),),
    ),
    CallFormat("deepseek", (_CALLS_BEGIN,), f"{_CALL_BEGIN}%s{_SEP}", _CALL_END, "", _DEEPSEEK, last=_CALLS_END),
    CallFormat(
        "deepseek_fenced",
        openings=(_CALLS_BEGIN,),
        before=f"{_CALL_BEGIN}function{_SEP}%s\n```json\n",
        after=f"\n```{_CALL_END}",
        between="\n",
        last=_CALLS_END,
        fields=_DEEPSEEK,
    ),
    BARE,
)

THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = (
    ReasoningFormat(
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        then="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        markup=("<|channel|>commentary<|message|>", "<|channel|>final <|constrain|>json<|message|>", "<|end|>"),
    ),
    ReasoningFormat("<|channel>thought\n", "<channel|>"),
    ReasoningFormat("[THINK]", "[/THINK]"),
    THINK,
)


def bare_heads(name: str) -> tuple[str, str]:
    """How Llama 3 begins a call."""
    return BARE.head(name), '{"type": "function", ' + BARE.head(name)[1:]


def pattern_of(field: Field, side: str) -> str | None:
    """A field's "open" or "close" as a regular expression."""
    literals = [field[side]] if isinstance(field.get(side), str) else field.get(side, ())
    return field.get(f"{side}_pattern") or "|".join(map(re.escape, literals)) or None
