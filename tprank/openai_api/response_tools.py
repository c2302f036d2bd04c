"""The tools of the Responses API. A model knows only functions, so each kind of tool is shown to it as one."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, Tag

from tprank.errors import InvalidRequest
from tprank.openai_api.bodies import MOST_AGENT_TOOLS, Function
from tprank.openai_api.responses import Json
from tprank.protocol.faults import quote
from tprank.protocol.fields import Lenient, Strict, forms, part_form

_HOSTED = re.compile(r"(web_search|image_generation|tool_search)(_|$)")
"""Tools that OpenAI offers its models in case they care to use one. A model that isn't told of them answers without."""

CUSTOM_ARGUMENT = "input"


class _Placed(Strict):
    """What tells OpenAI's servers when to show a tool. Here every tool is shown from the start."""

    defer_loading: bool = False
    allowed_callers: list[str] | None = None


class FunctionTool(Function, _Placed):
    type: Literal["function"]
    output_schema: dict[str, Any] | None = None

    def function(self) -> Json:
        return self.model_dump(include=set(Function.model_fields), exclude_none=True)


class InputFormat(Lenient):
    type: Literal["text", "grammar"] = "text"
    syntax: str | None = None
    definition: str | None = None


class CustomTool(_Placed):
    """A tool whose input is free text, such as Codex's apply_patch."""

    type: Literal["custom"]
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    format: InputFormat = InputFormat()

    def function(self) -> Json:
        told = "The tool's whole input, as plain text."
        if self.format.definition:
            told += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {CUSTOM_ARGUMENT: {"type": "string", "description": told}}
        parameters = {"type": "object", "properties": properties, "required": [CUSTOM_ARGUMENT]}
        return {"name": self.name, "description": self.description, "parameters": parameters}


Member = Annotated[FunctionTool, Tag("[function]")] | Annotated[CustomTool, Tag("[custom]")]
_SEVERAL = Field(max_length=MOST_AGENT_TOOLS, fail_fast=True)
Members = Annotated[list[Annotated[Member, forms(part_form, "a function or a custom tool")]], _SEVERAL]


class Namespace(Strict):
    type: Literal["namespace"]
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    tools: Members


def _own_tools(tools: Any) -> Any:
    if not isinstance(tools, list):
        return tools
    own = [tool for tool in tools if not _HOSTED.match(part_form(tool) or "")]
    if kind := next(
        (kind for kind in map(part_form, own) if kind not in (None, "function", "custom", "namespace")), None
    ):
        raise ValueError(
            f"{quote(kind)} is not a tool that tprank can run or parse; it takes functions and custom tools"
        )
    return own


Tools = Annotated[
    list[Annotated[Member | Annotated[Namespace, Tag("[namespace]")], forms(part_form, "a tool, with its type")]],
    _SEVERAL,
    BeforeValidator(_own_tools),
]


class Offered(NamedTuple):
    tool: FunctionTool | CustomTool
    namespace: Namespace | None = None

    @property
    def name(self) -> str:
        return flat_name(self.tool.name, self.namespace.name if self.namespace else None)

    def for_chat(self) -> Json:
        function = self.tool.function() | {"name": self.name}
        if self.namespace and self.namespace.description:
            function["description"] = f"{self.namespace.description}\n{function.get('description', '')}".rstrip()
        return {"type": "function", "function": function}


def flat_name(name: str, namespace: str | None) -> str:
    """What the model calls a tool. Codex ends the namespaces of MCP servers with the same two underscores."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


def offered(tools: list[FunctionTool | CustomTool | Namespace]) -> dict[str, Offered]:
    """The tools, by the names that the model calls them."""

    def each() -> Iterator[Offered]:
        for tool in tools:
            yield from (Offered(one, tool) for one in tool.tools) if isinstance(tool, Namespace) else [Offered(tool)]

    by_name: dict[str, Offered] = {}
    for tool in each():
        if by_name.setdefault(tool.name, tool) is not tool:
            raise InvalidRequest(f"two tools have the name {quote(tool.name)}", "tools")
        if len(by_name) > MOST_AGENT_TOOLS:
            raise InvalidRequest(f"there are more than the limit of {MOST_AGENT_TOOLS:,} tools", "tools")
    return by_name
