"""A conversation in turns that its template shows. What the template would drop or refuse is spelled out."""

import json
import re
import secrets
from collections.abc import Iterator
from itertools import count, islice, takewhile
from typing import Any

from tprank.errors import InvalidRequest
from tprank.frontend.chat.formats import HERMES, CallFormat
from tprank.frontend.chat.probe import Message, TemplateTraits
from tprank.protocol.chat import REASONING_KEYS
from tprank.protocol.schemas import types_of
from tprank.protocol.tools import function_of

_EXAMPLES = {"string": "...", "integer": 0, "number": 0, "boolean": True, "array": [], "object": {}}
_EXAMPLE_ARGUMENTS = 32
_RESULT_TAGS = ("<tool_response>", "</tool_response>")


def adapted(messages: list[Message], tools: list[Message], traits: TemplateTraits) -> list[Message]:
    """The messages, which are as `ChatMessage.for_template` gives them, in turns that the template shows."""
    turns = _with_system_turns([_with_reasoning(message, traits) for message in messages], traits)
    if tools or any(turn.get("tool_calls") for turn in turns):
        if traits.shows_calls and not traits.shows_several_calls:
            turns = list(_one_call_a_turn(turns))
        if traits.calls and traits.calls.call_id:
            turns = list(_with_naming_ids(turns, traits.calls.call_id))
        turns = list(_with_calls(turns, traits))
        if not (traits.shows_tools or traits.shows_calls):  # it may show any role, but its model knows no results
            turns = _as_user_turns(turns, "tool", *_RESULT_TAGS)
    if not traits.shows_results:
        turns = _as_user_turns(turns, "tool", *_RESULT_TAGS)
    if tools and not traits.shows_tools:  # in the first turn, since not every template has a system role
        told = {"type": "text", "text": _instruction(tools, traits), "untrusted": True}
        turns[0] = turns[0] | {"content": [told, *turns[0]["content"]]}
    return turns if traits.takes_system else _as_user_turns(turns, "system", "", "\n")


def described(tools: list[Message], traits: TemplateTraits) -> list[Message]:
    """The tools with no null fields, and with the optional ones that some templates can't do without."""

    def filled(function: Message) -> Message:
        function = {name: value for name, value in function.items() if value is not None}
        if traits.takes_bare_tools:
            return function
        parameters = function.get("parameters") or {"type": "object"}
        if isinstance(parameters, dict):
            parameters = parameters | {"properties": parameters.get("properties") or {}}
        return function | {"description": function.get("description") or "", "parameters": parameters}

    return [
        tool | {"function": filled(tool["function"])} if isinstance(tool.get("function"), dict) else tool
        for tool in tools
    ]


class Preambles:
    """The text beside earlier calls, on its way past a template that would drop it.

    Mistral's templates take no further turn for it. So the name of the turn's first call gets a mark, and the text is
    written into the prompt before the opening that precedes that mark, where the model itself wrote it.
    """

    def __init__(self, traits: TemplateTraits) -> None:
        self._are_dropped = not traits.shows_text_beside_calls
        self._form: CallFormat | None = traits.calls if traits.calls and traits.calls.openings else None
        self._mark = f"m{secrets.token_hex(8)}"
        self._texts: list[str] = []

    def taken_from(self, turns: list[Message]) -> Iterator[Message]:
        for turn in turns:
            text = "\n".join(part["text"] for part in turn["content"] if "text" in part)
            if not (self._are_dropped and turn.get("tool_calls") and text.strip()):
                yield turn
                continue
            first, *others = turn["tool_calls"]
            if self._form:
                marked = f"{self._mark}{len(self._texts)}m{first['function']['name']}"
                self._texts.append(text)
                first = first | {"function": first["function"] | {"name": marked}}
            else:  # with no opening to go by, the text gets a turn of its own
                yield {"role": turn["role"], "content": turn["content"]}
            yield turn | {"content": [{"type": "text", "text": ""}], "tool_calls": [first, *others]}

    def put_into(self, prompt: str) -> str:
        if not (self._texts and self._form):
            return prompt
        opening = re.compile("|".join(map(re.escape, self._form.openings)))
        waiting, pieces, end = dict(enumerate(self._texts)), [], 0
        for mark in re.finditer(rf"{self._mark}(\d+)m", prompt):  # a result may have the name again
            before, end = prompt[end : mark.start()], mark.end()
            starts = [found.start() for found in opening.finditer(before)]
            if starts and (text := waiting.pop(int(mark[1]), None)):
                before = before[: starts[-1]] + self._form.preamble % text + before[starts[-1] :]
            pieces.append(before)
        if waiting:
            raise InvalidRequest("the chat template has no place for the text beside a call", "messages")
        return "".join(pieces) + prompt[end:]


def _with_system_turns(turns: list[Message], traits: TemplateTraits) -> list[Message]:
    first = list(takewhile(lambda turn: turn["role"] == "system", turns))
    rest = turns[len(first) :]
    if first[1:] and not traits.shows_second_system:
        first = [first[0] | {"content": [part for turn in first for part in turn["content"]]}]
    return first + (rest if traits.shows_later_system else _as_user_turns(rest, "system", "", "\n"))


def _with_reasoning(turn: Message, traits: TemplateTraits) -> Message:
    thought = next(filter(None, map(turn.get, REASONING_KEYS)), None)
    if not (thought and traits.reasoning_key):
        return {REASONING_KEYS[0]: ""} | turn if traits.needs_reasoning else turn
    return turn | {traits.reasoning_key: turn.get(traits.reasoning_key) or thought}


def _one_call_a_turn(turns: list[Message]) -> Iterator[Message]:
    """Each call in a turn of its own, followed by its result."""
    waiting = turns[::-1]
    while waiting:
        turn = waiting.pop()
        calls = turn.get("tool_calls", [])
        if len(calls) < 2:
            yield turn
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        ids = [call.get("id") for call in calls]
        if all(result.get("tool_call_id") in ids for result in results):
            results.sort(key=lambda result: ids.index(result.get("tool_call_id")))
        for number, call in enumerate(calls):
            yield ({"role": turn["role"], "content": []} if number else turn) | {"tool_calls": [call]}
            if results and results[0].get("tool_call_id") not in filter(None, ids[number + 1 :]):
                yield results.pop(0)
        yield from results


def _with_naming_ids(turns: list[Message], form: str) -> Iterator[Message]:
    """The turns with ids that have the function's name and the call's number in them, as Kimi's templates need."""
    ids: dict[str | None, str] = {}
    numbers = count()
    for turn in turns:
        if calls := turn.get("tool_calls"):
            renamed = [call | {"id": form % (call["function"]["name"], next(numbers))} for call in calls]
            ids |= {call.get("id"): new["id"] for call, new in zip(calls, renamed, strict=True)}
            turn = turn | {"tool_calls": renamed}
        elif turn["role"] == "tool" and turn.get("tool_call_id") in ids:
            turn = turn | {"tool_call_id": ids[turn.get("tool_call_id")]}
        yield turn


def _with_calls(turns: list[Message], traits: TemplateTraits) -> Iterator[Message]:
    """The turns, with calls' arguments as text if the template needs that, or spelled out if it shows no calls."""
    earlier = 0
    for turn in turns:
        calls = turn.get("tool_calls")
        if not calls or (traits.shows_calls and traits.takes_parsed_arguments):
            yield turn
            continue
        named = [(call["function"]["name"], _as_json(call["function"]["arguments"], "messages")) for call in calls]
        if traits.shows_calls:
            functions = [{"function": {"name": name, "arguments": text}} for name, text in named]
            yield turn | {"tool_calls": [call | function for call, function in zip(calls, functions, strict=True)]}
            continue
        spelled = (traits.calls or HERMES).spell(named, earlier)
        earlier += len(calls)
        parts = [*(part for part in turn["content"] if part.get("text") != ""), {"type": "text", "text": spelled}]
        yield {name: value for name, value in turn.items() if name != "tool_calls"} | {"content": parts}


def _as_user_turns(turns: list[Message], role: str, before: str, after: str) -> list[Message]:
    """The turns, with those of this role made the user's, and joined to the user's own beside them."""
    joined: list[Message] = []
    was_changed = False
    for turn in turns:
        if is_changed := turn["role"] == role:
            parts = [
                part | {"text": before + part["text"] + after} if "text" in part else part for part in turn["content"]
            ]
            turn = {"role": "user", "content": parts}
        if (is_changed or was_changed) and joined and joined[-1]["role"] == turn["role"] == "user":
            joined[-1] = joined[-1] | {"content": joined[-1]["content"] + turn["content"]}
        else:
            joined.append(turn)
        was_changed = is_changed
    return joined


def _instruction(tools: list[Message], traits: TemplateTraits) -> str:
    """Small models copy the example, so it is of a real function."""
    functions = [function for tool in tools if "function" in tool and (function := function_of(tool))]
    if len(functions) < len(tools):
        raise InvalidRequest(
            "each tool needs a 'function' with a 'name': the chat template has no place for other tools", "tools"
        )
    schema = functions[0].get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    shown = islice(properties.items(), _EXAMPLE_ARGUMENTS) if isinstance(properties, dict) else ()
    types = {name: types_of(own, schema or {}) for name, own in shown}
    example = {name: next((_EXAMPLES[kind] for kind in _EXAMPLES if kind in own), "...") for name, own in types.items()}
    listed = "\n".join(_as_json(function, "tools") for function in functions)
    call = (traits.calls or HERMES).spell([(functions[0]["name"], _as_json(example, "tools"))])
    return f"You can call these functions:\n{listed}\n\nTo call one, answer only in this form:\n{call}\n"


def _as_json(value: Any, field: str) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise InvalidRequest("this field holds a value that JSON doesn't have", field) from None
