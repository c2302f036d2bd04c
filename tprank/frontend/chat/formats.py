"""How families of models write their reasoning and their tool calls. Each is as the family's chat template has it.

One description serves three ends: to parse an answer, to hold it to a grammar, and to spell out earlier calls.
"""

import json
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from tprank.protocol.tools import parse_arguments

Field = dict[str, Any]
"""A field of a response template of transformers'."""


class ReasoningFormat(NamedTuple):
    opening: str
    closing: str
    then: str = ""  # what comes between the closing and the next part
    answer: str = ""  # what opens the content
    header: str = ""  # a regular expression for the ways to open the content, if it has several
    markup: tuple[str, ...] = ()  # what else is no part of the content

    @property
    def field(self) -> Field:
        return {"open": self.opening, "close": self.closing}


class Tags(NamedTuple):
    """What stands round an argument that is written as bare text."""

    before_key: str
    before_value: str
    after_value: str
    before_json: str = ""  # in place of `before_value`, if a value that is no string has another

    def head(self, key: str, is_string: bool) -> str:
        return self.before_key + key + (self.before_value if is_string else self.before_json or self.before_value)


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
    tags: Tags | None = None
    keywords: bool = False  # the arguments are Python's; with neither this nor tags, they are JSON
    json_call: tuple[str, str] | None = None  # `before` and `after` for arguments that only JSON can hold
    after_number: str | None = None  # if the call's number follows `before`, and then this
    call_id: str | None = None  # from a name and a number, if templates take a call's name from its id
    preamble: str = "%s"  # how text stands before the opening
    markup: tuple[str, ...] = ()  # further tokens that parsing needs to see

    @property
    def as_json(self) -> Self:
        """The same format with JSON arguments, which its parser takes too."""
        if self.json_call is None:
            return self
        before, after = self.json_call
        return replace(self, before=before, after=after, tags=None, keywords=False, json_call=None)

    def spell(self, calls: list[tuple[str, str]], first_number: int = 0) -> str:
        """Calls as the model would write them, from each one's name and JSON arguments."""
        if self.json_call and not all(isinstance(parse_arguments(text), dict) for _, text in calls):
            return self.as_json.spell(calls, first_number)
        written = (
            self.head(name)
            + ("" if self.after_number is None else f"{number}{self.after_number}")
            + self._spell_arguments(text)
            + self.after
            for number, (name, text) in enumerate(calls, first_number)
        )
        between = "\n" if self.between is None else self.between
        return "".join(self.openings[:1]) + self.first + between.join(written) + self.last

    def head(self, name: str) -> str:
        return self.before % (_dumps(name)[1:-1] if '"%s"' in self.before else name)

    def _spell_arguments(self, text: str) -> str:
        if self.keywords:
            return ", ".join(f"{key}={_dumps(value)}" for key, value in parse_arguments(text).items())
        if self.tags is None:
            return text
        return "".join(
            self.tags.head(key, isinstance(value, str))
            + (value if isinstance(value, str) else _dumps(value))
            + self.tags.after_value
            for key, value in parse_arguments(text).items()
        )


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


_STRING = r'"(?:\\.|[^"\\])*+"|[^"]'
_CONTAINER = r'[\[{](?>"(?:\\.|[^"\\\n])*+"|[^"<])*?[\]}]'  # JSON, whose strings may hold a closing tag


def _json(opening: str, closing: str, step: str = _STRING) -> Field:
    """A call, or a list of them, that is JSON with the name inside.

    A closing within an argument doesn't count: `step` takes one character, or a whole argument.
    """
    return {"open_pattern": opening, "close_pattern": rf"\G(?>{step})*?\K{closing}", "content": "json", "repeats": True}


def _named(opening: str, closing: str, step: str = _STRING, **arguments: Any) -> Field:
    """A call whose opening has the group `name`. Its arguments may be left blank, which is no JSON."""
    named = {"function": {"name": "{name}", "arguments": "{content}"}}
    return _json(opening, closing, step) | {"content_args": {"allow_non_json": True} | arguments, "transform": named}


def _tagged(opening: str, start: str, argument: str, closing: str = "</tool_call>", **arguments: Any) -> Field:
    """A call whose arguments are each between tags that begin with `start`."""
    argument = argument.replace("VALUE", rf"(?P<value>{_CONTAINER}|.*?)")
    step = rf"{re.sub(r'[?]P<[a-z]+>', '?:', argument)}|(?!{start})."
    return _named(opening, closing, step, tag_pattern=argument, **arguments) | {"content": "xml-inline"}


def _invoking(name: str, section: str, prefix: str = "", says_type: bool = False) -> CallFormat:
    """A section of `invoke` elements, each with `parameter` elements. `prefix` stands before both of those names."""
    invoke, parameter = f"{prefix}invoke", f"{prefix}parameter"
    opening = rf'(?:<{section}>\s*)?<{invoke} name="(?P<name>[^"\n]+)">'
    kind, typing = "", {}
    tags = Tags(f'<{parameter} name="', '">', f"</{parameter}>\n")
    if says_type:
        kind = ' string="(?P<string>true|false)"'
        typing = {"value_parser_by": {"group": "string", "parsers": {"false": {"name": "json"}}}}
        tags = tags._replace(before_value='" string="true">', before_json='" string="false">')
    argument = f'<{parameter} name="(?P<key>[^"]+)"{kind}>VALUE</{parameter}>'
    before, after = f'<{invoke} name="%s">\n', f"</{invoke}>\n"
    return CallFormat(
        name,
        openings=(f"<{section}>",),
        first="\n",
        before=before,
        after=after,
        between="",
        last=f"</{section}>",
        tags=tags,
        json_call=(before, f"\n{after}"),
        fields=(
            _named(rf"{opening}(?=\s*\{{)", f"</{invoke}>"),
            _tagged(
                rf"{opening}(?=\s*</?{prefix}(?:parameter|invoke))", f"<{parameter}", argument, f"</{invoke}>", **typing
            ),
        ),
    )


def _listing(name: str, openings: tuple[str, ...], fields: tuple[Field, ...], closing: str = "") -> CallFormat:
    """A format whose calls are one JSON list."""
    return CallFormat(name, openings, _JSON_HEAD, "}", ", ", fields, first="[", last=f"]{closing}")


def _deepseek(name: str) -> str:
    return "<{0}tool{1}{2}{0}>".format("\N{FULLWIDTH VERTICAL LINE}", _BLOCK, name.replace(" ", _BLOCK))


_BLOCK = "\N{LOWER ONE EIGHTH BLOCK}"
_CALLS_BEGIN, _CALL_BEGIN, _SEP, _CALL_END, _CALLS_END = map(
    _deepseek, ("calls begin", "call begin", "sep", "call end", "calls end")
)
_JSON_HEAD = '{"name": "%s", "arguments": '
_TAGGED_JSON = _json(r"<tool_call>(?=\s*[\[{])", "</tool_call>")
_GRANITE = _json(r"<\|tool_call\|>", r"(?=<\|tool_call\|>)")
_MISTRAL_CALL = r"\[TOOL_CALLS\]\s*(?P<name>[^\s\[]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]"
_MISTRAL_NEXT = r"(?=\[TOOL_CALLS\])"
_MISTRAL = (_json(r"\[TOOL_CALLS\](?=\s*\[)", _MISTRAL_NEXT), _named(_MISTRAL_CALL, _MISTRAL_NEXT))
_DEEPSEEK_CALL = rf"(?:{_CALLS_BEGIN})?{_CALL_BEGIN}"
_DEEPSEEK = (
    _named(rf"{_DEEPSEEK_CALL}function{_SEP}(?P<name>[^\s{{]+)\s*```json", f"```{_CALL_END}"),
    _named(rf"{_DEEPSEEK_CALL}(?P<name>[^\s<]+){_SEP}(?=\s*[{{<])", _CALL_END),
)
_GEMMA_QUOTE = '<|"|>'
_DSML = "\N{FULLWIDTH VERTICAL LINE}DSML\N{FULLWIDTH VERTICAL LINE}"
_LFM_START, _LFM_END = r"<\|tool_call_start\|>", r"<\|tool_call_end\|>"
_PYTHON_STRING = r"'(?:\\.|[^'\\])*+'"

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
        json_call=(HERMES.before, HERMES.after),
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
        json_call=(HERMES.before, HERMES.after),
        fields=(
            _TAGGED_JSON,
            _tagged(
                r"<tool_call>\s*(?P<name>[^\s<\[{][^\s<]*)(?=\s*<(?:arg_key>|/tool_call>))",
                "<arg_key>",
                r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>VALUE</arg_value>",
            ),
        ),
    ),
    _listing("granite", ("<|tool_call|>", "<tool_call>"), (_GRANITE, _TAGGED_JSON)),
    CallFormat("mistral", ("[TOOL_CALLS]",), "%s[ARGS]", "", "[TOOL_CALLS]", _MISTRAL, markup=("[CALL_ID]",)),
    _listing("mistral_list", ("[TOOL_CALLS]",), _MISTRAL),
    CallFormat(
        "gemma4",
        openings=("<|tool_call>",),
        before="call:%s",
        after="<tool_call|>",
        between="<|tool_call>",
        markup=(_GEMMA_QUOTE,),
        fields=(
            _named(
                r"<\|tool_call>call:(?P<name>[^\s{<]+)(?=\s*[{<])",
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
        preamble="<|channel|>commentary<|message|>%s<|end|><|start|>assistant",
        fields=(
            _named(r"(?:<\|channel\|>\w+)? to=functions\.(?P<name>[^\s<]+).*?<\|message\|>", r"<\|(?:call|end)\|>"),
        ),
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
    CallFormat(
        "kimi",
        openings=("<|tool_calls_section_begin|>",),
        before="<|tool_call_begin|>functions.%s:",
        after_number="<|tool_call_argument_begin|>",
        after="<|tool_call_end|>",
        between="",
        last="<|tool_calls_section_end|>",
        call_id="functions.%s:%d",
        fields=(
            _named(
                r"(?:<\|tool_calls_section_begin\|>\s*)?<\|tool_call_begin\|>\s*"
                r"(?:functions\.)?(?P<name>[^\s<]+):\d+\s*<\|tool_call_argument_begin\|>",
                r"<\|tool_call_end\|>",
            ),
        ),
    ),
    _invoking("minimax", "minimax:tool_call"),
    CallFormat(
        "minimax_m1",
        openings=("<tool_calls>",),
        first="\n",
        before=_JSON_HEAD,
        after="}\n",
        between="",
        last="</tool_calls>",
        fields=(_json(r"(?:<tool_calls>\s*|\G)(?=\{)", r'(?:\n(?=\{\s*"name")|</tool_calls>)'),),
    ),
    _invoking("deepseek_v32", f"{_DSML}function_calls", _DSML, says_type=True),
    _invoking("deepseek_v4", f"{_DSML}tool_calls", _DSML, says_type=True),
    _invoking("deepseek_v41", f"{_DSML} calls", f"{_DSML} ", says_type=True),
    CallFormat(
        "lfm2",
        openings=("<|tool_call_start|>",),
        first="[",
        before="%s(",
        after=")",
        between=", ",
        last="]<|tool_call_end|>",
        keywords=True,
        json_call=(_JSON_HEAD, "}"),
        fields=(
            _json(rf"{_LFM_START}(?=\s*\[?\s*\{{)", _LFM_END),
            _json(rf"{_LFM_START}(?=\s*\[\s*[\w\]])", _LFM_END, f"{_PYTHON_STRING}|{_STRING}")
            | {"content": "python-call-list"},
        ),
    ),
    _listing("nemotron", ("<TOOLCALL>",), (_json("<TOOLCALL>", "</TOOLCALL>"),), closing="</TOOLCALL>"),
    BARE,
)

THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = (
    ReasoningFormat(
        opening="<|channel|>analysis<|message|>",
        closing="<|end|>",
        then="<|start|>assistant",
        answer="<|channel|>final<|message|>",
        header=r"<\|channel\|>(?:final|commentary)(?:[^<=]|<\|constrain\|>){0,64}<\|message\|>",
        markup=("<|end|>",),
    ),
    ReasoningFormat(" to=self<|message|>", "<|eom|>", "<|start|>assistant", " to=user<|message|>"),  # Muse
    ReasoningFormat("<|think|>", "<|end|>", "<|begin|>assistant", "<|content|>", markup=("<|end|>",)),  # Solar Open
    ReasoningFormat(  # Inkling
        "<|content_thinking|>", "<|end_message|>", "<|message_model|>", "<|content_text|>", markup=("<|end_message|>",)
    ),
    ReasoningFormat(  # Kimi K3
        opening="<|open|>think<|sep|>",
        closing="<|close|>think<|sep|>",
        answer="<|open|>response<|sep|>",
        markup=("<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    ReasoningFormat("<|channel>thought\n", "<channel|>"),  # Gemma 4
    ReasoningFormat("[THINK]", "[/THINK]"),
    THINK,
)


def bare_heads(name: str) -> tuple[str, str]:
    """How Llama 3 begins a call."""
    return BARE.head(name), '{"type": "function", ' + BARE.head(name)[1:]
