"""OpenAI's request bodies. A generation's also takes tprank's own parameters; any other field is refused."""

import contextlib
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, Field, Tag, ValidationError

from tprank.errors import InvalidRequest, TprankError
from tprank.openai_api import json_text
from tprank.openai_api.errors import ApiError
from tprank.openai_api.vllm_fields import VllmFields
from tprank.protocol import limits
from tprank.protocol.chat import MessageFields, RefusalPart, TextPart
from tprank.protocol.faults import first_fault, quote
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
from tprank.protocol.requests import Parameters, ReasoningEffort
from tprank.protocol.tools import ToolPolicy

MOST_TOOLS = 128
MOST_AGENT_TOOLS = 1024  # a coding agent sends those of all its MCP servers
MOST_PROMPTS = 2048
PARAMETER_BYTES = 64 * 2**20
"""A list's parameters, times its prompts: each prompt travels with a copy."""

NOT_AN_OBJECT = "the body should be a JSON object, sent with Content-Type: application/json"

NAME_CHARS = 1024


def _input_form(value: Any) -> str:
    return f"list of {type_name(value[0])}" if isinstance(value, list) and value else type_name(value)


Ids = Annotated[list[int], Field(min_length=1, max_length=limits.LIST_ITEMS, fail_fast=True)]
_SEVERAL = Field(max_length=MOST_PROMPTS, fail_fast=True)
Inputs = Annotated[
    Annotated[str, Tag("[str]")]
    | Annotated[Ids, Tag("[list of int]")]
    | Annotated[list[str], _SEVERAL, Tag("[list of str]")]
    | Annotated[list[Ids], _SEVERAL, Tag("[list of list]")],
    forms(_input_form, "a string, a list of token ids, or a list of either; and not an empty list"),
]


class RequestBody(Strict):
    """The fields of every request, none of which changes an answer. `listed` names the one with the prompts."""

    listed: ClassVar[str]

    model: str | None = None
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    prompt_cache_retention: str | None = None

    @property
    def end_user(self) -> str:
        return (self.safety_identifier or self.user or "")[:NAME_CHARS]

    @property
    def prompts(self) -> list[Any]:
        given = getattr(self, self.listed)
        return given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]

    @property
    def may_answer_at_length(self) -> bool:
        """Whether working out the reply can take long, however short the body."""
        return False

    def own_names(self) -> dict[str, str]:
        """This body's names for the client's fields that an error may name."""
        return {"op": "model", "texts": "input", "ids": "prompt", "continuation": "echo", "images": "messages"}

    @contextlib.contextmanager
    def naming_errors(self) -> Iterator[None]:
        """Renames the field of an error that is raised inside, as `own_names` says."""
        try:
            yield
        except TprankError as error:
            error.field = self.own_names().get(error.field or "", error.field)
            raise


class StreamOptions(Lenient):
    include_usage: bool = False


class SchemaFormat(Strict):
    schema_: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: SchemaFormat | None = None


def _by_model(value: Any) -> None:
    raise ValueError("over HTTP an adapter is a model; give its name as model")


class GenerationBody(RequestBody, Parameters, VllmFields):
    lora: Annotated[None, BeforeValidator(_by_model)] = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None

    @property
    def may_answer_at_length(self) -> bool:
        return (self.logprobs is not None or self.prompt_logprobs is not None) and not self.stream

    def own_names(self) -> dict[str, str]:
        guided = dict.fromkeys(("json_schema", "regex"), self.guiding_field) if self.guiding_field else {}
        return super().own_names() | ({} if self.json_schema else {"json_schema": "response_format"}) | guided

    def params(self) -> dict[str, Any]:
        """The parameters that were given, as the client takes them."""
        params = {name: getattr(self, name) for name in self.model_fields_set & Parameters.model_fields.keys()}
        if (shape := self.response_format) and (shape.type == "json_schema") != bool(shape.json_schema):
            raise InvalidRequest("the format has a json_schema if, and only if, that is its type", "response_format")
        if shape and shape.type != "text":
            if params.keys() & {"json_schema", "regex"}:
                raise InvalidRequest("give only one of response_format, json_schema and regex", "response_format")
            params["json_schema"] = shape.json_schema.schema_ if shape.json_schema else {"type": "object"}
        if self.stream and self.prompt_logprobs is not None:
            raise InvalidRequest("this parameter can't go with stream", "prompt_logprobs")
        return params | self.guidance(params) | ({"clip_max_tokens": True} if self.max_tokens else {})


class CompletionBody(GenerationBody):
    listed = "prompt"

    prompt: Inputs
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    best_of: int = 1
    suffix: Annotated[str, only("")] = ""

    @property
    def may_answer_at_length(self) -> bool:
        return super().may_answer_at_length or self.echo or len(self.prompts) > 1

    def params(self) -> dict[str, Any]:
        if self.best_of not in (1, self.n):
            raise InvalidRequest("the value can only be 1 or n, since tprank returns every sample", "best_of")
        params, count = super().params(), len(self.prompts)
        if count > 1 and count * (size := sum(map(len, json_text.pieces(params)))) > PARAMETER_BYTES:
            raise InvalidRequest(
                f"{count:,} prompts with {size:,} bytes of parameters each are more than the limit of "
                f"{PARAMETER_BYTES:,} bytes; send fewer at a time",
                "prompt",
            )
        return params


class ImageUrl(Lenient):
    url: str


class ImagePart(Lenient):
    type: Literal["image_url"]
    image_url: Annotated[
        Annotated[ImageUrl, Tag("[dict]")] | Annotated[str, Tag("[str]")], forms(type_name, "a map with a url")
    ]


Part = Annotated[
    Annotated[TextPart, Tag("[text]")]
    | Annotated[ImagePart, Tag("[image_url]")]
    | Annotated[RefusalPart, Tag("[refusal]")],
    forms(part_form, "a map whose type is 'text', 'image_url' or 'refusal'"),
]


class HttpMessage(MessageFields):
    """A message in OpenAI's own forms. The client's other forms of an image would have the gateway read its files."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextOrList[Part] | None = None


class Function(Strict):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class AllowedTools(Strict):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(min_length=1, max_length=MOST_TOOLS, fail_fast=True)


class AllowedChoice(Strict):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolMode = Literal["none", "auto", "required"]
ToolChoice = Annotated[
    Annotated[ToolMode, Tag("[str]")]
    | Annotated[Tool, Tag("[function]")]
    | Annotated[AllowedChoice, Tag("[allowed_tools]")],
    forms(choice_form, "'none', 'auto', 'required', a function or allowed_tools"),
]


class ChatBody(GenerationBody):
    listed = "messages"

    messages: list[HttpMessage] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    top_logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MOST_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: ReasoningEffort | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    # OpenAI's fields that tprank takes only with values that change no answer.
    prediction: dict[str, Any] | None = None  # only a hint for speed
    modalities: Annotated[list[str], only(["text"], [])] = Field(["text"])
    verbosity: Annotated[str, only("medium")] = "medium"
    functions: Annotated[list[Any], only([])] = Field([])
    function_call: Annotated[str, only("none", "auto")] = "none"
    audio: Unsupported = None
    moderation: Unsupported = None
    web_search_options: Unsupported = None

    @property
    def has_images(self) -> bool:
        contents = (message.get("content") for message in self.conversation())
        parts = (part for content in contents if isinstance(content, list) for part in content)
        return any(part_form(part) in ("image", "image_url") for part in parts)

    def conversation(self) -> list[dict[str, Any]]:
        """The messages, as the client takes them."""
        return [message.model_dump(exclude_unset=True) for message in self.messages]

    def params(self) -> dict[str, Any]:
        of_a_chat = {"tools", "tool_choice", "parallel_tool_calls", "reasoning_effort", "continue_final_message"}
        chat = self.model_dump(include=of_a_chat, exclude_none=True, exclude_defaults=True)
        has_schema = self.model_fields_set & {"json_schema", "regex"} or self.guiding_field
        if has_schema and ToolPolicy.of(chat.get("tools"), chat.get("tool_choice", "auto")).is_required:
            raise InvalidRequest("a required tool call can't go with json_schema or regex", "tool_choice")
        params = super().params() | chat
        if self.max_completion_tokens:
            params |= {"max_tokens": self.max_completion_tokens, "clip_max_tokens": True}
        if self.top_logprobs:
            if self.logprobs is None:
                raise InvalidRequest("this parameter needs logprobs to be true", "top_logprobs")
            params["logprobs"] = self.top_logprobs
        if self.logprobs is not None:
            params["content_logprobs"] = True
        variables = self.chat_template_kwargs or {}
        if self.add_generation_prompt and self.continue_final_message:
            raise InvalidRequest("the value can't be true with continue_final_message", "add_generation_prompt")
        if self.add_generation_prompt is False and not self.continue_final_message:
            variables = variables | {"add_generation_prompt": False}
        return params | ({"chat_template_kwargs": variables} if variables else {})


B = TypeVar("B", bound=RequestBody)


async def parse(kind: type[B], data: bytes) -> B:
    return validate(kind, json_text.load(data))


def validate(kind: type[B], fields: Any) -> B:
    """An untrusted body as a request. The error has its first fault, without the input, which may be huge."""
    if not isinstance(fields, dict):
        raise ApiError(400, NOT_AN_OBJECT)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        path, message = first_fault(error)
    place = ".".join(quote(str(part)).strip("'") for part in path)
    raise ApiError(400, f"{place}: {message}" if place else message, str(path[0])[:40] if path else None)
