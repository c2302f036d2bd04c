"""The body of Anthropic's Messages API, and the chat that it comes to."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Tag

from tprank.openai_api.bodies import MOST_AGENT_TOOLS, NAME_CHARS, RequestBody
from tprank.openai_api.responses import Json
from tprank.protocol.faults import quote
from tprank.protocol.fields import Lenient, Strict, TextOrList, Unsupported, forms, only, part_form
from tprank.protocol.requests import CacheSalt, ReasoningEffort, StopStrings

_HOSTED_TOOL = re.compile(r"(web_search|web_fetch|tool_search|advisor)(_|$)")
"""Tools that Anthropic's servers run if the model cares to. A model that isn't told of them answers without."""

_ATTRIBUTION = "x-anthropic-billing-header:"
"""Begins a block of Claude Code's system prompt that is meant for Anthropic's servers, and would spoil the cache."""

_EFFORT_BY_BUDGET: dict[int, ReasoningEffort] = {16384: "high", 4096: "medium", 0: "low"}


class Text(Lenient):
    type: Literal["text"]
    text: str

    def for_chat(self) -> Json:
        return {"type": "text", "text": self.text}


def _inline(kind: str) -> BeforeValidator:
    def check(source: Any) -> Any:
        if part_form(source) != kind:
            raise ValueError(f"the source's type should be {kind!r}: tprank fetches no URL or file, and reads no PDF")
        return source

    return BeforeValidator(check)


class Source(Lenient):
    media_type: str = Field(max_length=100)
    data: str


class Image(Lenient):
    type: Literal["image"]
    source: Annotated[Source, _inline("base64")]

    def for_chat(self) -> Json:
        return {"type": "image_url", "image_url": {"url": f"data:{self.source.media_type};base64,{self.source.data}"}}


class Document(Lenient):
    type: Literal["document"]
    source: Annotated[Source, _inline("text")]
    title: str = ""
    context: str = ""

    def for_chat(self) -> Json:
        return {"type": "text", "text": "\n".join(filter(None, [self.title, self.context, self.source.data]))}


class ToolReference(Lenient):
    type: Literal["tool_reference"]
    tool_name: str

    def for_chat(self) -> Json:
        return {"type": "text", "text": f"The tool {self.tool_name} can be called."}


Shown = (
    Annotated[Text, Tag("[text]")]
    | Annotated[Image, Tag("[image]")]
    | Annotated[Document, Tag("[document]")]
    | Annotated[ToolReference, Tag("[tool_reference]")]
)


class ToolResult(Lenient):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextOrList[Annotated[Shown, forms(part_form, "a text, image, document or tool_reference block")]] = ""
    is_error: bool = False

    def for_chat(self, names: dict[str, str]) -> Json:
        content = self.content if isinstance(self.content, str) else [block.for_chat() for block in self.content]
        if self.is_error:
            content = (
                f"Error: {content}" if isinstance(content, str) else [{"type": "text", "text": "Error:"}, *content]
            )
        named = {"name": names[self.tool_use_id]} if self.tool_use_id in names else {}
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content, **named}


class ToolUse(Lenient):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any] = Field({})

    def for_chat(self) -> Json:
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.input}}


class Thinking(Lenient):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


Block = Annotated[
    Shown
    | Annotated[ToolUse, Tag("[tool_use]")]
    | Annotated[ToolResult, Tag("[tool_result]")]
    | Annotated[Thinking, Tag("[thinking]")],
    forms(
        lambda block: (part_form(block) or "").removeprefix("redacted_"),
        "a text, image, document, thinking, tool_use or tool_result block",
    ),
]


class Turn(Lenient):
    role: Literal["user", "assistant", "system"]
    content: TextOrList[Block]


class Tool(Lenient):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None

    def for_chat(self) -> Json:
        function = self.model_dump(include={"name", "description", "strict"}, exclude_none=True)
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


def _own_tools(tools: Any) -> Any:
    if not isinstance(tools, list):
        return tools
    own = [tool for tool in tools if not _HOSTED_TOOL.match(part_form(tool) or "")]
    if kind := next((kind for kind in map(part_form, own) if kind not in (None, "custom")), None):
        raise ValueError(f"only Anthropic's models know the tool {quote(kind)}; declare it with an input_schema")
    return own


class ToolChoice(Strict):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> Json | str:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingOptions(Lenient):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(Strict):
    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputOptions(Lenient):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class CountTokensBody(RequestBody):
    """It takes all of a message's fields, since clients count the very body that they are about to send."""

    listed = "messages"

    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: TextOrList[Text] = ""
    tools: Annotated[list[Tool], Field(max_length=MOST_AGENT_TOOLS, fail_fast=True), BeforeValidator(_own_tools)] = (
        Field([])
    )
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions = ThinkingOptions()
    output_config: OutputOptions = OutputOptions()
    output_format: OutputFormat | None = None
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: StopStrings = Field([])
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=0)
    stream: bool = False
    seed: int | None = None
    cache_salt: CacheSalt = None
    timeout: float | None = Field(None, gt=0)

    # These concern Anthropic's own service, or only let it leave out some of the conversation.
    cache_control: dict[str, Any] | None = None
    context_management: dict[str, Any] | None = None
    diagnostics: dict[str, Any] | None = None
    billing_policy: Any = None
    fallbacks: Any = None
    inference_geo: str | None = None
    speed: str | None = None
    container: Unsupported = None
    mcp_servers: Annotated[list[Any], only([])] = Field([])

    @property
    def end_user(self) -> str:
        user = (self.metadata or {}).get("user_id")
        return user[:NAME_CHARS] if isinstance(user, str) else super().end_user

    def own_names(self) -> dict[str, str]:
        own = {"json_schema": "output_config", "stop": "stop_sequences", "reasoning_effort": "thinking"}
        return super().own_names() | own

    def params(self) -> Json:
        """The parameters of the client's `chat`. A last turn of the assistant's is the start of the answer."""
        alike = {"max_tokens", "temperature", "top_p", "top_k", "seed", "cache_salt", "timeout"}
        shape = self.output_config.format or self.output_format
        return self.model_dump(include=alike) | {
            "clip_max_tokens": True,
            "stop": self.stop_sequences or None,
            "tools": [tool.for_chat() for tool in self.tools] or None,
            "tool_choice": self.tool_choice.for_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self._effort(),
            "json_schema": shape and shape.schema_,
            "continue_final_message": self.messages[-1].role == "assistant" and self.messages[-1].content != [],
        }

    def _effort(self) -> ReasoningEffort:
        if self.thinking.type == "disabled":
            return "none"
        if self.output_config.effort or (budget := self.thinking.budget_tokens) is None:
            return self.output_config.effort or "medium"
        return next(effort for least, effort in _EFFORT_BY_BUDGET.items() if budget >= least)

    def conversation(self) -> list[Json]:
        """The chat's messages. Each result is a turn of its own, and consecutive turns of one role are one."""
        system = [Text(type="text", text=self.system)] if isinstance(self.system, str) else self.system
        parts = [block.for_chat() for block in system if block.text and not block.text.startswith(_ATTRIBUTION)]
        turns: list[Json] = [{"role": "system", "content": parts}] if parts else []
        names: dict[str, str] = {}  # of the calls, by their ids
        for message in self.messages:
            blocks = [Text(type="text", text=message.content)] if isinstance(message.content, str) else message.content
            for block in blocks:
                if isinstance(block, ToolResult):
                    turns.append(block.for_chat(names))
                    continue
                if not turns or turns[-1]["role"] != message.role:
                    turns.append({"role": message.role, "content": []})
                if isinstance(block, ToolUse):
                    turns[-1].setdefault("tool_calls", []).append(block.for_chat())
                    names[block.id] = block.name
                elif isinstance(block, Thinking):
                    turns[-1]["reasoning"] = turns[-1].get("reasoning", "") + block.thinking
                else:
                    turns[-1]["content"].append(block.for_chat())
        return turns


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1)
