"""OpenAI's request bodies. A generation's also takes tprank's own parameters; any other field is refused."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from tprank.errors import InvalidRequest
from tprank.protocol import limits
from tprank.protocol.requests import Parameters

MOST_PROMPTS = 2048

Ids = Annotated[list[int], Field(min_length=1, fail_fast=True)]
Inputs = str | Ids | Annotated[list[str] | list[Ids], Field(min_length=1, max_length=MOST_PROMPTS)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        return (
            {name: value for name, value in fields.items() if value is not None} if isinstance(fields, dict) else fields
        )


class Lenient(Strict):
    """Programs send our own replies back, with whatever their library has added."""

    model_config = ConfigDict(extra="ignore")


class Common(Strict):
    model: str | None = None
    user: str | None = None

    def own_names(self) -> dict[str, str]:
        """For the client's fields that an error may name, those of this body that they were made from."""
        return {"op": "model", "texts": "input", "ids": "prompt", "continuation": "echo", "images": "messages"}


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


class Generation(Common, Parameters):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None

    def own_names(self) -> dict[str, str]:
        return super().own_names() | ({} if self.json_schema else {"json_schema": "response_format"})

    def params(self) -> dict[str, Any]:
        """For the client: those that were given."""
        params = {name: getattr(self, name) for name in self.model_fields_set & Parameters.model_fields.keys()}
        if (shape := self.response_format) and (shape.type == "json_schema") != bool(shape.json_schema):
            raise InvalidRequest("has a json_schema if, and only if, that is its type", "response_format")
        if shape and shape.type != "text":
            if params.keys() & {"json_schema", "regex"}:
                raise InvalidRequest("give only one of this, json_schema and regex", "response_format")
            params["json_schema"] = shape.json_schema.schema_ if shape.json_schema else {"type": "object"}
        return params


class CompletionBody(Generation):
    prompt: Inputs
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""


class TextPart(Lenient):
    type: Literal["text"]
    text: str


class ImageUrl(Lenient):
    url: str


class ImagePart(Lenient):
    type: Literal["image_url"]
    image_url: ImageUrl | str


class Call(Lenient):
    name: str
    arguments: str


class ToolCall(Lenient):
    id: str
    type: Literal["function"] = "function"
    function: Call


class ChatMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[TextPart | ImagePart, Field(discriminator="type")]] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None


class Function(Strict):
    name: str = Field(min_length=1, max_length=256)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict):
    type: Literal["function"]
    function: Function


class ChatBody(Generation):
    messages: list[ChatMessage] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(None, ge=1)
    top_logprobs: int | None = Field(None, ge=0, le=limits.TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] | None = None
    # These change no answer.
    metadata: dict[str, Any] | None = None
    store: bool | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    modalities: list[Literal["text"]] | None = None

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def own_names(self) -> dict[str, str]:
        return super().own_names() | ({"json_schema": "tools"} if self.forces_call else {})

    def params(self) -> dict[str, Any]:
        if self.forces_call and self.model_fields_set & {"json_schema", "regex"}:
            raise InvalidRequest("holds the answer to a call, so it can't go with json_schema or regex", "tool_choice")
        params = super().params()
        if self.max_completion_tokens:
            params["max_tokens"] = self.max_completion_tokens
        if self.top_logprobs:
            if self.logprobs is None:
                raise InvalidRequest("needs logprobs to be true", "top_logprobs")
            params["logprobs"] = self.top_logprobs
        return params | ({"chat_template_kwargs": self.chat_template_kwargs} if self.chat_template_kwargs else {})


class EmbeddingBody(Common):
    input: Inputs
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    truncate: bool = False
    prompt_name: str | None = None


def several(given: str | list[int] | list[str] | list[list[int]]) -> list[Any]:
    return [given] if isinstance(given, str) or isinstance(given[0], int) else list(given)
