"""The grammar of a chat's whole answer: thinking, then calls or content. It is written in llguidance's Lark."""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from enum import Enum, auto
from typing import Any

from tprank.errors import InvalidRequest
from tprank.frontend.chat.formats import HERMES, CallFormat, ReasoningFormat, Tags, bare_heads
from tprank.frontend.structured_output import Grammar, schema_grammar
from tprank.protocol.schemas import is_any_string, types_of
from tprank.protocol.tools import Function, ToolPolicy

_JSON_PIECE = re.compile(r'"(?:\\.|[^"\\])*"|[:,] |.')
_OUTER_REFERENCE = re.compile(r'"\$ref": "(?!#/\$defs/)')  # it would lead elsewhere from an argument's own schema
_PLAIN_OBJECT = {"type", "properties", "required", "additionalProperties", "title", "description", "$defs", "$schema"}
_KEYWORD = re.compile(r"[A-Za-z_][A-Za-z0-9_]*(?:[-.][A-Za-z0-9_]+)*")  # the names that transformers reads in a call


class Thinking(Enum):
    """Where a prompt leaves the model."""

    OVER = auto()
    POSSIBLE = auto()
    BEGUN = auto()


def _text(*texts: str) -> str:
    return json.dumps(joined, ensure_ascii=False) if (joined := "".join(texts)) else ""


def _either(forms: Iterable[str]) -> str:
    return f"({' | '.join(forms)})"


class AnswerGrammar:
    """Builds one request's grammar. Schemas stay grammars of their own, to which the rules refer."""

    def __init__(self) -> None:
        self._rules, self._parts = ["TEXT: /(?s:.*)/"], list[Grammar]()

    def build(
        self,
        reasoning: ReasoningFormat | None,
        thinking: Thinking,
        calls: CallFormat,
        policy: ToolPolicy,
        content: Grammar | None,
        several: bool,
    ) -> list[Grammar]:
        """Without a grammar for the `content`, it is any text that opens no call."""
        may_think = bool(reasoning) and thinking is Thinking.POSSIBLE
        answers = []
        if policy.functions:
            is_free = not (content or policy.is_required)
            body = self._calls(calls, policy.functions, several and not policy.is_required, is_free)
            opening = _either(map(_text, calls.openings)) if calls.openings else ""
            if not is_free:
                answers.append(f"{_text(*calls.openings[:1])} {body}")
            else:
                # Text that opens thinking is not this text, or a call that is drafted there would count.
                unthinking = f" & ~(/\\s*/ {_text(reasoning.opening)} TEXT)" if reasoning and may_think else ""
                if opening:
                    self._rules.append(f"lead[lazy]: (TEXT {opening}){unthinking}")
                    answers += [f"lead {body}", "FREE"]
                else:
                    unthinking += f" & ~(TEXT {_text(*HERMES.openings)} TEXT)"
                    answers += [body, "FREE"]
                self._rules.append(f"FREE: TEXT{unthinking}")
        if content and not policy.is_required:
            opened = reasoning is None or thinking is Thinking.OVER
            answers.append(f"{'' if opened or not reasoning else _text(reasoning.answer)} {self._part(content)}")
        thought = ""
        if reasoning and thinking is not Thinking.OVER:
            opening = rf"/\n?/ {_text(reasoning.opening)}" if may_think else ""
            self._rules.append(f"thought[lazy]: {opening} TEXT {_text(reasoning.closing)}")
            gap = _text(reasoning.then) or (
                r"/\n{1,2}/?" if content or policy.is_required or not calls.openings else ""
            )
            thought = f"(thought {gap}){'?' * may_think}"
        lark = "\n".join([f"start: {thought} {_either(answers)}", *self._rules])
        return [{"name": "answer", "lark_grammar": lark}, *self._parts]

    def _part(self, grammar: Grammar) -> str:
        self._parts.append(grammar | {"name": (name := f"part{len(self._parts)}")})
        return f"@{name}"

    def _calls(self, form: CallFormat, functions: Sequence[Function], several: bool, beside_text: bool) -> str:
        if form.keywords and not all(map(_takes_keywords, functions)):  # one list can't mix the two kinds of call
            form = form.as_json
        self._rules.append(f"call: {_either(self._call(form, function, beside_text) for function in functions)}")
        if form.between == "":  # the next call and the end begin alike, and forcing that part would spell out a token
            self._rules.append('%llguidance {"no_forcing": true}')
        further = f"({_text(form.between)} call)*" if several and form.between is not None else ""
        return f"{_text(form.first)} call {further} {_text(form.last)}"

    def _call(self, form: CallFormat, function: Function, beside_text: bool) -> str:
        """Where tags can't say what the schema says, the call is JSON, which those formats' parsers take too."""
        if form.keywords:
            return f"{_text(form.head(function.name))} {self._keywords(function)} {_text(form.after)}"
        with suppress(InvalidRequest):  # it is raised again below, if the function is held to its schema
            if form.tags and (arguments := self._tagged(form.tags, function.parameters)) is not None:
                return f"{_text(form.head(function.name))} {arguments} {_text(form.after)}"
        form, schema = form.as_json, function.parameters if function.is_held else {"type": "object"}
        head = form.head(function.name)
        # The lexer never backs up, so a bare call must be cut into the pieces that JSON content beside it has.
        begun = " ".join(map(_text, [head] if form.openings else _JSON_PIECE.findall(head)))
        if beside_text and not form.openings:  # the answer is any text, until it has all of a call's beginning
            begun = f"head{len(self._rules)}"
            self._rules.append(f"{begun}[lazy]: {_either(map(_text, bare_heads(function.name)))}")
        if form.after_number is not None:
            begun += f" /[0-9]{{1,4}}/ {_text(form.after_number)}"
        return f"{begun} {self._part(schema_grammar(schema))} {_text(form.after)}"

    def _keywords(self, function: Function) -> str:
        """Python's keyword arguments, in the schema's order. Their values are JSON, which Python's calls may hold."""
        schema = function.parameters
        first = further = ""  # the arguments from one on: as the call's first, and after another
        for name, own in reversed(schema.get("properties", {}).items()):
            value = self._value_part(own if function.is_held else {}, schema)
            argument, is_required = f"{_text(name, '=')} {value}", name in schema.get("required", [])
            number = len(self._rules)
            without = "" if is_required else f" | {first}"
            self._rules.append(f"first{number}: {argument} {further}{without}")
            self._rules.append(f"further{number}: ({_text(', ')} {argument}){'' if is_required else '?'} {further}")
            first, further = f"first{number}", f"further{number}"
        return first

    def _tagged(self, tags: Tags, schema: dict[str, Any]) -> str | None:
        if not _is_plain_object(schema):
            return None
        arguments = []
        for name, own in schema.get("properties", {}).items():
            if not (value := self._value(tags, own, schema)):
                return None
            head = tags.head(name, is_string=not value.startswith("@"))
            arguments.append(f"({_text(head)} {value}){'' if name in schema.get('required', []) else '?'}")
        return " ".join(arguments)

    def _value_part(self, schema: Any, root: dict[str, Any]) -> str:
        own = schema if isinstance(schema, dict) else {"allOf": [schema]}
        return self._part(schema_grammar({"$defs": root.get("$defs", {})} | own))

    def _value(self, tags: Tags, schema: Any, root: dict[str, Any]) -> str | None:
        """A string has no quotes, and any other value is JSON: a reference to its own grammar."""
        types, closing = types_of(schema, root), tags.after_value
        if is_any_string(schema, root) and types <= {"string", "null"}:
            end = closing.strip()
            if not any(rule.startswith("string") for rule in self._rules):
                self._rules.append(f"string[lazy]: TEXT {_text(end)}")
            return f"string {_text(closing.partition(end)[2])}"
        if (
            types == {"string"}
            and isinstance(words := schema.get("enum"), list)
            and schema.keys() <= _PLAIN_OBJECT | {"enum"}
        ):
            return (
                _either(_text(word, closing) for word in words)
                if all(isinstance(word, str) for word in words)
                else None
            )
        if not types or "string" in types:
            return None
        return f"{self._value_part(schema, root)} {_text(closing)}"


def _is_plain_object(schema: dict[str, Any]) -> bool:
    """Whether the schema says no more than which arguments there are, and what each must fit on its own."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not (schema.keys() <= _PLAIN_OBJECT and isinstance(properties, dict) and isinstance(required, list)):
        return False
    if schema.get("additionalProperties") or _OUTER_REFERENCE.search(json.dumps(schema, default=str)):
        return False
    return all(isinstance(name, str) and name in properties for name in [*properties, *required])


def _takes_keywords(function: Function) -> bool:
    if not _is_plain_object(function.parameters):
        return False
    return all(map(_KEYWORD.fullmatch, [function.name, *function.parameters.get("properties", {})]))
