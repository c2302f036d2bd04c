"""A chat's messages. Whichever way they came, they are checked here, and put into the one form that templates get."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, Tag, model_validator

from tprank.protocol.fields import Lenient, TextOrList, Unsupported, forms, part_form, shallow
from tprank.protocol.tools import parse_arguments

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")

_NEED_CONTENT = ("system", "developer", "user")


class TextPart(Lenient):
    type: Literal["text"]
    text: str
    untrusted: bool = False  # special tokens stay text here, whatever the role

    def for_template(self) -> dict[str, Any]:
        return self.model_dump()


class RefusalPart(Lenient):
    type: Literal["refusal"]
    refusal: str

    def for_template(self) -> dict[str, Any]:
        return {"type": "text", "text": self.refusal}


class ImagePlace(Lenient):
    """The place of one of the request's `images`."""

    type: Literal["image"]

    @model_validator(mode="before")
    @classmethod
    def _require_no_source(cls, part: Any) -> Any:
        if part != {"type": "image"}:
            raise ValueError('the server opens no path or URL; send the file under images, and {"type": "image"} here')
        return part

    def for_template(self) -> dict[str, Any]:
        return {"type": "image"}


class CalledFunction(Lenient):
    name: str = Field(min_length=1)
    arguments: Any = ""  # a map, or its JSON


class ToolCall(Lenient):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _wrap_bare_function(cls, call: Any) -> Any:
        if isinstance(call, dict) and call.get("function") is None and "name" in call:
            return {"id": call.get("id"), "function": call}
        return call

    def for_template(self) -> dict[str, Any]:
        function = {"name": self.function.name, "arguments": parse_arguments(self.function.arguments)}
        return self.model_dump(include={"id", "type"}, exclude_none=True) | {"function": function}


class MessageFields(Lenient):
    """A message but for its content, whose images are data URLs over HTTP and places on the wire."""

    role: str = Field(min_length=1)
    name: str | None = None
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    function_call: Unsupported = None
    audio: Unsupported = None


Part = Annotated[
    Annotated[TextPart, Tag("[text]")]
    | Annotated[RefusalPart, Tag("[refusal]")]
    | Annotated[ImagePlace, Tag("[image]")],
    forms(
        lambda part: "image" if part_form(part) == "image_url" else part_form(part),
        "a map whose type is 'text', 'image' or 'refusal'",
    ),
]


class ChatMessage(MessageFields):
    """A message on the wire. Its further fields are for the template to read."""

    model_config = ConfigDict(extra="allow")

    content: TextOrList[Part] = ""

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.role in _NEED_CONTENT and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message needs content")
        return self

    def for_template(self) -> dict[str, Any]:
        """The message with a list of parts as its content, and with calls whose arguments are parsed.

        An empty name, reasoning or list of calls is left out, since many templates ask only whether a field is there.
        """
        if isinstance(self.content, str):
            parts = [{"type": "text", "text": self.content}] if self.content else []
        else:
            parts = [part.for_template() for part in self.content]
        if self.refusal or not parts:
            parts.append({"type": "text", "text": self.refusal or ""})
        optional = {key: getattr(self, key, None) for key in REASONING_KEYS} | {
            "name": self.name,
            "tool_calls": [call.for_template() for call in self.tool_calls],
            "tool_call_id": self.tool_call_id,
        }
        role = "system" if self.role == "developer" else self.role
        given = {name: value for name, value in optional.items() if value}
        further = {name: value for name, value in (self.model_extra or {}).items() if name not in optional}
        return {"role": role, "content": parts} | given | further


Conversation = Annotated[list[ChatMessage], Field(fail_fast=True), BeforeValidator(shallow)]
