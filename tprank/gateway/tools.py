"""Tool calls: telling a model of its tools, holding it to one, and finding the calls in what it wrote."""

import json
import re
import secrets
from dataclasses import replace
from typing import Any

from tprank.client.results import Choice
from tprank.errors import InvalidRequest
from tprank.openai_api.requests import ChatBody, Function
from tprank.openai_api.responses import Json
from tprank.protocol import limits
from tprank.protocol.requests import TOOL_CALL_TAGS

_OPEN, _CLOSE = TOOL_CALL_TAGS
_TAGGED = re.compile(f"{_OPEN}(.*?)(?:{_CLOSE}|$)", re.DOTALL)
_BARE = re.compile(r"\s*[\[{]")
_INSTRUCTION = (
    "You can call these functions:\n{}\n\nTo call one, answer with only this:\n"
    f'{_OPEN}{{{{"name": "the function", "arguments": {{{{...}}}}}}}}{_CLOSE}'
)


def forced_schema(body: ChatBody) -> Json:
    """The JSON schema of the one call that `tool_choice` demands."""
    functions = [tool.function for tool in body.tools]
    if not isinstance(body.tool_choice, str):
        functions = [function for function in functions if function.name == body.tool_choice.function.name]
    if not functions:
        raise InvalidRequest("asks for a call, but tools has no such function", "tool_choice")
    return {
        "anyOf": [
            _call_schema(function, f"#/anyOf/{index}/properties/arguments") for index, function in enumerate(functions)
        ]
    }


def _call_schema(function: Function, home: str) -> Json:
    def moved(schema: Any, depth: int = 0) -> Any:
        """The schema, with its references to its own root leading to `home`."""
        if depth > limits.NESTING:
            raise InvalidRequest(f"is nested more than {limits.NESTING} deep", "tools")
        if isinstance(schema, list):
            return [moved(item, depth + 1) for item in schema]
        if not isinstance(schema, dict):
            return schema
        inner = {name: moved(value, depth + 1) for name, value in schema.items()}
        is_local = isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/"))
        return inner | {"$ref": home + schema["$ref"][1:]} if is_local else inner

    arguments = {"type": "object"} | moved(function.parameters or {})
    arguments.pop("$id", None)  # references would be resolved against it
    if not arguments.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:  # a function takes only the arguments that it names
        arguments.setdefault("additionalProperties", False)
    return {
        "type": "object",
        "properties": {"name": {"const": function.name}, "arguments": arguments},
        "required": ["name", "arguments"],
        "additionalProperties": False,
    }


def spelled_out(messages: list[Json], tools: list[Json]) -> list[Json]:
    """The messages with tools, calls and results as plain turns, for a chat template that knows nothing of tools."""

    def adding(content: Any, before: str, after: str) -> Any:
        if isinstance(content, list):
            return [{"type": "text", "text": before}] * bool(before) + content + [{"type": "text", "text": after}]
        return f"{before}{content or ''}{after}"

    turns = []
    for message in messages:
        role, content = message["role"], message.get("content")
        if role == "tool":
            message = {"role": "user", "content": adding(content, "<tool_response>", "</tool_response>")}
        elif calls := [call["function"] for call in message.get("tool_calls") or ()]:
            lines = (
                f'{_OPEN}{{"name": {json.dumps(call["name"])}, "arguments": {call["arguments"]}}}{_CLOSE}'
                for call in calls
            )
            message = {"role": role, "content": adding(content, "", "\n".join(lines))}
        turns.append(message)
    if tools:  # in the first turn, since not every template has a system role
        told = _INSTRUCTION.format("\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
        own = turns[0].get("content") or ""
        parts = own if isinstance(own, list) else [{"type": "text", "text": own}]
        turns[0] = turns[0] | {"content": [{"type": "text", "text": f"{told}\n\n", "untrusted": True}, *parts]}
    return turns


class ToolCallParser:
    """Splits one choice's text into content and calls. What may yet turn out to be a call is held back.

    Calls are JSON with a `name` and `arguments` or `parameters`: between <tool_call> tags, or else the whole answer.
    """

    def __init__(self, body: ChatBody) -> None:
        self._names = {tool.function.name for tool in body.offered_tools}
        self._most = None if body.parallel_tool_calls else 1
        self._text, self._sent = "", 0

    def push(self, choice: Choice) -> tuple[Choice, list[Json]]:
        """An answer or its next chunk, with only the content that can go out now; and at the end, the calls."""
        if not self._names:
            return choice, []
        content, reason = self._release(choice.text), choice.finish_reason
        rest, calls = self._close() if reason else ("", [])
        reason = "tool_calls" if calls and reason == "stop" else reason
        return replace(choice, text=content + rest, finish_reason=reason), calls

    def _release(self, text: str) -> str:
        self._text += text
        if _BARE.match(self._text):
            return ""
        safe = self._text.find(_OPEN, self._sent)
        if safe < 0:
            safe = len(self._text) - next(n for n in range(len(_OPEN), -1, -1) if self._text.endswith(_OPEN[:n]))
        start, self._sent = self._sent, len(self._text[:safe].rstrip())
        return self._text[start : self._sent]

    def _close(self) -> tuple[str, list[Json]]:
        """The rest of the content, and the calls."""
        held = self._text[self._sent :]
        bare = bool(_BARE.match(self._text))
        found = [self._parse(piece) for piece in ([held] if bare else _TAGGED.findall(held))]
        if not found or not all(found):
            return held, []
        rest = "" if bare else _TAGGED.sub("", held).rstrip()
        return rest, [call for calls in found for call in calls][: self._most]

    def _parse(self, text: str) -> list[Json]:
        """The calls in a text; none unless all of it is calls of known functions."""
        try:
            parsed = json.loads(text)
            calls = [
                (call["name"], call.get("arguments", call.get("parameters")))
                for call in (parsed if isinstance(parsed, list) else [parsed])
            ]
            if not all(name in self._names and isinstance(arguments, dict) for name, arguments in calls):
                return []
            return [
                {
                    "id": secrets.token_hex(5)[:9],  # Mistral's templates take ids of nine letters and digits only
                    "type": "function",
                    "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)},
                }
                for name, arguments in calls
            ]
        except (KeyError, RecursionError, TypeError, ValueError):
            return []
