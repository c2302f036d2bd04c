"""A conversation in turns that its template shows. What the template would drop or refuse is spelled out."""

import json
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any

from tprank.errors import InvalidRequest
from tprank.frontend.chat.probe import REASONING_KEYS, Message, TemplateTraits
from tprank.frontend.json_schema import types_of
from tprank.protocol.tools import function_of

_EXAMPLES = {"string": "...", "integer": 0, "number": 0, "boolean": True, "array": [], "object": {}}
_EXAMPLE_ARGUMENTS = 32


def adapted(messages: list[Message], tools: list[Message], traits: TemplateTraits) -> list[Message]:
    """Every message has a list of parts as its content, and any calls' arguments parsed."""
    turns = _with_system_turns([_with_reasoning(message, traits) for message in messages], traits)
    if tools or any(turn.get("tool_calls") for turn in turns):
        if traits.shows_calls and not traits.shows_several_calls:
            turns = list(_one_call_a_turn(turns))
        turns = [_with_calls(turn, traits) for turn in turns]
        if not (traits.shows_results and (traits.shows_tools or traits.shows_calls)):
            turns = _as_user_turns(turns, "tool", "<tool_response>", "</tool_response>")
    if tools and not traits.shows_tools:  # in the first turn, since not every template has a system role
        told = {"type": "text", "text": _instruction(tools, traits), "untrusted": True}
        turns[0] = turns[0] | {"content": [told, *turns[0]["content"]]}
    return turns if traits.takes_system else _as_user_turns(turns, "system", "", "\n")


def described(tools: list[Message], traits: TemplateTraits) -> list[Message]:
    """With the optional fields that some templates can't do without."""
    if traits.takes_bare_tools:
        return tools
    defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [
        tool | {"function": defaults | tool["function"]} if isinstance(tool.get("function"), dict) else tool
        for tool in tools
    ]


def _with_system_turns(turns: list[Message], traits: TemplateTraits) -> list[Message]:
    first = list(takewhile(lambda turn: turn["role"] == "system", turns))
    rest = turns[len(first) :]
    if first[1:] and not traits.shows_second_system:
        first = [first[0] | {"content": [part for turn in first for part in turn["content"]]}]
    return first + (rest if traits.shows_later_system else _as_user_turns(rest, "system", "", "\n"))


def _with_reasoning(turn: Message, traits: TemplateTraits) -> Message:
    thought = next(filter(None, map(turn.get, REASONING_KEYS)), None)
    if not (thought and traits.reasoning_key):
        return turn
    has_both = turn.get("tool_calls") and any(part.get("text") for part in turn["content"])
    if has_both and not traits.takes_reasoning_beside_content:
        return {name: value for name, value in turn.items() if name not in REASONING_KEYS}
    return turn | {traits.reasoning_key: turn.get(traits.reasoning_key) or thought}


def _one_call_a_turn(turns: list[Message]) -> Iterator[Message]:
    """Each call in a turn of its own, followed by its result."""
    waiting = turns[::-1]
    while waiting:
        turn = waiting.pop()
        if not isinstance(calls := turn.get("tool_calls"), list) or len(calls) < 2:
            yield turn
            continue
        results = []
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        ids = [call.get("id") if isinstance(call, dict) else None for call in calls]
        if all(result.get("tool_call_id") in ids for result in results):
            results.sort(key=lambda result: ids.index(result.get("tool_call_id")))
        for number, call in enumerate(calls):
            yield ({"role": turn["role"], "content": []} if number else turn) | {"tool_calls": [call]}
            if results and results[0].get("tool_call_id") not in filter(None, ids[number + 1 :]):
                yield results.pop(0)
        yield from results


def _with_calls(turn: Message, traits: TemplateTraits) -> Message:
    calls = turn.get("tool_calls")
    if not calls or (traits.shows_calls and traits.takes_parsed_arguments):
        return turn
    functions = [function for function in map(function_of, calls if isinstance(calls, list) else ()) if function]
    if not functions or len(functions) < len(calls):
        raise InvalidRequest("a tool call needs a 'function' with a 'name'", "messages")
    texts = [_as_json(function.get("arguments", {}), "messages") for function in functions]
    if traits.shows_calls:
        each = zip(calls, functions, texts, strict=True)
        return turn | {"tool_calls": [call | {"function": own | {"arguments": text}} for call, own, text in each]}
    spelled = traits.calls.spell([(function["name"], text) for function, text in zip(functions, texts, strict=True)])
    parts = [*(part for part in turn["content"] if part.get("text") != ""), {"type": "text", "text": spelled}]
    return {name: value for name, value in turn.items() if name != "tool_calls"} | {"content": parts}


def _as_user_turns(turns: list[Message], role: str, before: str, after: str) -> list[Message]:
    """With the turns of this role made the user's, and joined to the user's own beside them."""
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
            "each needs a 'function' with a 'name': the chat template has no place for others", "tools"
        )
    schema = functions[0].get("parameters")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    shown = islice(properties.items(), _EXAMPLE_ARGUMENTS) if isinstance(properties, dict) else ()
    types = {name: types_of(own, schema or {}) for name, own in shown}
    example = {name: next((_EXAMPLES[kind] for kind in _EXAMPLES if kind in own), "...") for name, own in types.items()}
    listed = "\n".join(_as_json(function, "tools") for function in functions)
    call = traits.calls.spell([(functions[0]["name"], _as_json(example, "tools"))])
    return f"You can call these functions:\n{listed}\n\nTo call one, answer only in this form:\n{call}\n"


def _as_json(value: Any, field: str) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except TypeError:
        raise InvalidRequest("holds a value that JSON doesn't have", field) from None
