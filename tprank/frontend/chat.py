"""OpenAI-style messages to a prompt, through the model's chat template."""

import inspect
import json
from typing import Any

from tprank.errors import InvalidRequest
from tprank.protocol.requests import Generate, quote

_TEMPLATE_OPTIONS = {"add_generation_prompt", "continue_final_message", "documents"}


class ChatTemplate:
    def __init__(self, tokenizer: Any, placeholder: str | None = None) -> None:
        """`placeholder` is the token that stands for an image, if the model takes any."""
        self._tokenizer = tokenizer
        self._placeholder = placeholder
        self._takes_parts = placeholder is not None and _takes_parts(tokenizer, placeholder)
        # A request sets the template's variables. It must not reach the renderer's own arguments, the template least.
        arguments = set(inspect.signature(tokenizer.apply_chat_template).parameters)
        self._reserved = (arguments - _TEMPLATE_OPTIONS) | {"messages", "conversations"}

    @property
    def exists(self) -> bool:
        return bool(self._tokenizer.chat_template)

    @property
    def takes_tools(self) -> bool:
        return "tools" in str(self._tokenizer.chat_template)

    def posed(self, request: Generate) -> Generate:
        """The request, with a text that gives its images no places as one user turn."""
        if not request.images:
            return request
        if self._placeholder is None:
            raise InvalidRequest("this model takes only text; images need a vision-language model", "images")
        text = request.prompt
        if not text or not isinstance(text, str) or self._placeholder in text or request.messages is not None:
            return request
        if not self.exists:
            raise InvalidRequest(
                f"needs {self._placeholder} in each image's place: there is no chat template", "prompt"
            )
        return request.model_copy(update={"prompt": None, "messages": [{"role": "user", "content": text}]})

    def render(self, request: Generate) -> str:
        if not self.exists:
            raise InvalidRequest(
                "this model has no chat template; send a raw prompt, or serve it with --chat-template", "messages"
            )
        if not request.messages:
            raise InvalidRequest("is empty", "messages")
        for name in self._reserved.intersection(request.chat_template_kwargs):
            raise InvalidRequest(f"{name} is not a template variable", "chat_template_kwargs")
        if request.tools and not self.takes_tools:
            raise InvalidRequest("this model's chat template has no place for tools", "tools")
        messages = [_normalise(message, index, self._placeholder) for index, message in enumerate(request.messages)]
        if self._placeholder:
            _place_images(messages, len(request.images), self._placeholder)
        if not self._takes_parts:
            messages = [message | {"content": _joined(message["content"], self._placeholder)} for message in messages]
        options = {"add_generation_prompt": not request.chat_template_kwargs.get("continue_final_message")}
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=request.tools or None, tokenize=False, **options | request.chat_template_kwargs
            )
        except Exception as error:  # a template is a program, and raises whatever its input provokes
            raise InvalidRequest(f"the chat template refused them: {str(error)[:200]!r}", "messages") from None
        return text


def _takes_parts(tokenizer: Any, placeholder: str) -> bool:
    """Whether the template reads lists of parts, as those of processors do. Some of them drop a plain string."""
    probe = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "."}]}]
    try:
        return placeholder in tokenizer.apply_chat_template(probe, tokenize=False)
    except Exception:
        return False


def _place_images(messages: list[dict[str, Any]], count: int, placeholder: str) -> None:
    """Images that neither a part nor a placeholder calls for go before the text of the last user turn."""
    parts = [part for message in messages for part in message["content"]]
    wanted = sum(part["type"] == "image" for part in parts)
    if wanted > count or 0 < wanted < count:
        raise InvalidRequest(f"there are {count}, but the messages have {wanted} image parts", "images")
    if count and not wanted and not any(placeholder in part["text"] for part in parts):
        last = next((message for message in reversed(messages) if message["role"] == "user"), messages[-1])
        last["content"] = [{"type": "image"}] * count + last["content"]


def _joined(parts: list[dict[str, Any]], placeholder: str | None) -> str:
    return "\n".join(part.get("text", placeholder or "") for part in parts)


def _normalise(message: dict[str, Any], index: int, placeholder: str | None) -> dict[str, Any]:
    """The message with a list of parts as its content."""

    def fault(text: str) -> InvalidRequest:
        return InvalidRequest(f"item {index}: {text}", "messages")

    if not isinstance(message.get("role"), str) or not message["role"]:
        raise fault("needs a 'role' string")
    content, calls = message.get("content"), message.get("tool_calls")
    if content is None and calls:
        content = ""
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    elif not isinstance(content, list):
        raise fault("'content' should be a string or a list of parts")
    try:
        message = message | {"content": [_part(part, placeholder is not None) for part in content]}
    except ValueError as error:
        raise fault(str(error)) from None
    if isinstance(calls, list):
        message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return message


def _part(part: Any, takes_images: bool) -> dict[str, Any]:
    if not isinstance(part, dict):
        raise ValueError("a content part should be a map")
    if part.get("type") == "text":
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part needs a 'text' string")
        return {"type": "text", "text": part["text"]}
    if not takes_images or part.get("type") not in ("image", "image_url"):
        taken = "text and images" if takes_images else "text"
        raise ValueError(f"this model takes only {taken}, not a part {quote(part.get('type'))}")
    if part != {"type": "image"}:
        raise ValueError('the server opens no path or URL; send the file under images, and {"type": "image"} here')
    return part


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI sends a call's arguments as JSON text; templates expect the object."""
    try:
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    except (TypeError, KeyError, ValueError, RecursionError):
        return call
