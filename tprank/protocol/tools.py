"""What a chat's `tools` and `tool_choice` allow its answer to call."""

import json
from typing import Any, NamedTuple, Self

from tprank.errors import InvalidRequest
from tprank.protocol.fields import shallow

_FORMS = "the value should be 'none', 'auto', 'required', a function, or allowed_tools"


class Function(NamedTuple):
    name: str
    parameters: dict[str, Any]  # a JSON schema
    is_held: bool  # to that schema, by a grammar


class ToolPolicy(NamedTuple):
    functions: tuple[Function, ...] = ()
    is_required: bool = False  # the answer is one call, and nothing else
    is_restricted: bool = False  # the model is told of more functions than it may call

    @classmethod
    def of(cls, tools: list[dict[str, Any]] | None, choice: Any) -> Self:
        mode, names = _read(choice)
        if mode == "none":
            return cls()
        known = {function["name"]: function for function in map(function_of, tools or ()) if function}
        if (names is not None and not set(names) <= known.keys()) or (mode == "required" and not (names or known)):
            raise InvalidRequest("the choice asks for a call, but tools has no such function", "tool_choice")
        functions = (
            Function(name, _schema(function), mode == "required" or function.get("strict") is True)
            for name, function in known.items()
            if names is None or name in names
        )
        return cls(tuple(functions), mode == "required", names is not None)

    @property
    def needs_grammar(self) -> bool:
        return self.is_restricted or any(function.is_held for function in self.functions)


def function_of(tool: Any) -> dict[str, Any] | None:
    """The function that a tool or a call names: in OpenAI's wrapper, or bare, as templates take it too."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    return function if isinstance(function, dict) and isinstance(function.get("name"), str) else None


def parse_arguments(given: Any) -> Any:
    """A call's arguments, from themselves or their JSON. Every spelling of none is {}; text that is no JSON stays."""
    if isinstance(given, str):
        try:
            parsed = shallow(json.loads(given.strip() or "{}"))
            json.dumps(parsed, ensure_ascii=False).encode()  # JSON can spell a lone surrogate, which no text may hold
        except (RecursionError, ValueError):
            return given
        given = parsed
    return {} if given in (None, "", []) else given


def _schema(function: dict[str, Any]) -> dict[str, Any]:
    given = function.get("parameters")
    schema = {"type": "object"} | (given if isinstance(given, dict) else {})
    if not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}:  # a function takes only the arguments that it names
        schema.setdefault("additionalProperties", False)
    return schema


def _read(choice: Any) -> tuple[str, list[str] | None]:
    """The mode, and the names of the functions if only some may be called."""
    match choice:
        case "none" | "auto" | "required":
            return choice, None
        case {"type": "function", "function": {"name": str(name)}}:
            return "required", [name]
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as tools},
        }:
            names = [function["name"] for function in map(function_of, tools) if function]
            if len(names) == len(tools):
                return mode, names
    raise InvalidRequest(_FORMS, "tool_choice")
