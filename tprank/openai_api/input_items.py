"""The body of the Responses API, and the chat that it comes to. No state is stored, and no tool is hosted."""

from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field, Tag

from tprank.openai_api.bodies import RequestBody, SchemaFormat, ToolMode
from tprank.openai_api.response_tools import (
    CUSTOM_ARGUMENT,
    CustomTool,
    FunctionTool,
    Members,
    Offered,
    Tools,
    flat_name,
    offered,
)
from tprank.openai_api.responses import Json
from tprank.protocol.chat import RefusalPart
from tprank.protocol.fields import (
    Lenient,
    Strict,
    TextOrList,
    Unsupported,
    choice_form,
    forms,
    only,
    part_form,
    type_name,
)
from tprank.protocol.requests import CacheSalt, ReasoningEffort


def _stored(value: Any) -> None:
    raise ValueError("this field needs stored state, and tprank stores none; send the whole conversation as input")


def _without_logprobs(included: Any) -> Any:
    """All else that a request can include is of hosted tools, or is reasoning that comes whole anyway."""
    if included == "message.output_text.logprobs":
        raise ValueError("this route gives no log-probabilities; use /v1/chat/completions")
    return included


Stored = Annotated[None, BeforeValidator(_stored)]


class Text(Lenient):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str

    def for_chat(self) -> Json:
        return {"type": "text", "text": self.text}


class Refusal(RefusalPart):
    def for_chat(self) -> Json:
        return self.model_dump()


class Image(Lenient):
    type: Literal["input_image"]
    file_id: Stored = None
    image_url: str

    def for_chat(self) -> Json:
        return {"type": "image_url", "image_url": {"url": self.image_url}}


def _part_kind(part: Any) -> str | None:
    return "text" if (kind := part_form(part)) and kind.endswith("_text") else kind


Part = Annotated[
    Annotated[Text, Tag("[text]")] | Annotated[Image, Tag("[input_image]")] | Annotated[Refusal, Tag("[refusal]")],
    forms(_part_kind, "a map whose type is 'input_text', 'output_text', 'input_image' or 'refusal'"),
]


class MessageItem(Lenient):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: TextOrList[Part]


class CallItem(Lenient):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str = ""
    input: str = ""

    def for_chat(self) -> Json:
        arguments = self.arguments if self.type == "function_call" else {CUSTOM_ARGUMENT: self.input}
        function = {"name": flat_name(self.name, self.namespace), "arguments": arguments}
        return {"id": self.call_id, "type": "function", "function": function}


class ResultItem(Lenient):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: TextOrList[Part] = ""


class ReasoningItem(Lenient):
    type: Literal["reasoning"]
    content: list[Text] = Field([], fail_fast=True)
    summary: list[Text] = Field([], fail_fast=True)


class HostedItem(Lenient):
    """A trace of a tool that OpenAI ran, in a conversation that began there. The answers that it led to remain."""

    type: Literal["web_search_call", "image_generation_call", "tool_search_call", "tool_search_output"]


def _item_kind(item: Any) -> str:
    kind = (part_form(item) or "message").replace("custom_tool_call", "function_call")
    return "hosted" if kind in get_args(HostedItem.model_fields["type"].annotation) else kind


Item = Annotated[
    Annotated[MessageItem, Tag("[message]")]
    | Annotated[CallItem, Tag("[function_call]")]
    | Annotated[ResultItem, Tag("[function_call_output]")]
    | Annotated[ReasoningItem, Tag("[reasoning]")]
    | Annotated[HostedItem, Tag("[hosted]")],
    forms(
        _item_kind,
        "a message, reasoning, or a function's or custom tool's call or output: an item_reference needs stored state, "
        "and the others a hosted tool",
    ),
]


class FlatAllowedChoice(Strict):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Members

    def for_chat(self) -> Json:
        tools = [Offered(tool).for_chat() for tool in self.tools]
        return {"type": self.type, self.type: {"mode": self.mode, "tools": tools}}


class TextFormat(Strict):
    type: Literal["text", "json_object"]


class TypedSchemaFormat(SchemaFormat):
    type: Literal["json_schema"]


class TextOptions(Strict):
    format: Annotated[
        Annotated[TextFormat, Tag("[other]")] | Annotated[TypedSchemaFormat, Tag("[schema]")],
        forms(lambda value: "schema" if part_form(value) == "json_schema" else "other", "a format"),
    ] = TextFormat(type="text")
    verbosity: Literal["low", "medium", "high"] = "medium"  # a hint that only OpenAI's models take; Codex sends it


class ReasoningOptions(Strict):
    effort: ReasoningEffort | None = None
    summary: str | None = None  # the reasoning comes whole
    generate_summary: str | None = None
    context: str | None = None  # the chat template decides which earlier reasoning the model reads


class ResponsesBody(RequestBody):
    listed = "input"

    input: Annotated[
        Annotated[str, Tag("[str]")] | Annotated[list[Item], Field(min_length=1, fail_fast=True), Tag("[list]")],
        forms(type_name, "a string or a list of items"),
    ]
    instructions: str | None = None
    tools: Tools = Field([])
    tool_choice: Annotated[
        Annotated[ToolMode, Tag("[str]")]
        | Annotated[FunctionTool, Tag("[function]")]
        | Annotated[CustomTool, Tag("[custom]")]
        | Annotated[FlatAllowedChoice, Tag("[allowed_tools]")],
        forms(choice_form, "'none', 'auto', 'required', a function, a custom tool or allowed_tools"),
    ] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = None
    cache_salt: CacheSalt = None
    timeout: float | None = Field(None, gt=0)
    truncation: Literal["auto", "disabled"] = "disabled"
    stream: bool = False
    stream_options: dict[str, Any] | None = None
    include: list[Annotated[str, BeforeValidator(_without_logprobs)]] = Field([], fail_fast=True)
    top_logprobs: Annotated[int, only(0)] = 0
    client_metadata: dict[str, Any] | None = None
    access_programs: dict[str, Any] | None = None
    max_tool_calls: int | None = None  # of hosted tools
    background: Annotated[bool, only(False)] = False
    context_management: Unsupported = None
    previous_response_id: Stored = None
    conversation: Stored = None
    prompt: Stored = None

    def own_names(self) -> dict[str, str]:
        own = {"json_schema": "text", "max_tokens": "max_output_tokens", "reasoning_effort": "reasoning"}
        return super().own_names() | own | dict.fromkeys(("messages", "images"), "input")

    def params(self) -> Json:
        """The parameters of the client's `chat`."""
        alike = {"temperature", "top_p", "seed", "timeout", "cache_salt", "parallel_tool_calls"}
        params = self.model_dump(include=alike)
        params |= {"max_tokens": self.max_output_tokens, "reasoning_effort": self.reasoning.effort}
        params |= {"tools": [tool.for_chat() for tool in offered(self.tools).values()] or None}
        params |= {"truncate": self.truncation == "auto" or None, "clip_max_tokens": self.max_output_tokens and True}
        params = {name: value for name, value in params.items() if value is not None}
        choice = (
            Offered(self.tool_choice) if isinstance(self.tool_choice, FunctionTool | CustomTool) else self.tool_choice
        )
        params["tool_choice"] = choice if isinstance(choice, str) else choice.for_chat()
        if isinstance(shape := self.text.format, SchemaFormat):
            return params | {"json_schema": shape.schema_}
        return params | ({"json_schema": {"type": "object"}} if shape.type == "json_object" else {})

    def messages(self) -> list[Json]:
        """The reasoning, text and calls that follow each other are one turn of the assistant's."""
        turns: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []

        def assistants(*empty: str) -> Json:
            """The open turn, if these of its parts are still empty; otherwise a new one."""
            if not turns or turns[-1]["role"] != "assistant" or any(map(turns[-1].get, empty)):
                turns.append({"role": "assistant", "content": ""})
            return turns[-1]

        names: dict[str, str] = {}
        for item in [MessageItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input:
            match item:
                case ReasoningItem():
                    thought = "\n".join(part.text for part in item.content or item.summary)
                    assistants("reasoning", "content", "tool_calls")["reasoning"] = thought
                case CallItem():
                    assistants().setdefault("tool_calls", []).append(call := item.for_chat())
                    names[item.call_id] = call["function"]["name"]
                case ResultItem(call_id=call_id):
                    named = {"name": names[call_id]} if call_id in names else {}
                    turns.append({"role": "tool", "tool_call_id": call_id, "content": _for_chat(item.output), **named})
                case MessageItem(role="assistant"):
                    assistants("content")["content"] = _for_chat(item.content)
                case MessageItem(role=role):
                    turns.append({"role": role, "content": _for_chat(item.content)})
        return turns


def _for_chat(content: str | list[Text | Image | Refusal]) -> str | list[Json]:
    return content if isinstance(content, str) else [part.for_chat() for part in content]
