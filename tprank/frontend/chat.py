"""OpenAI-style messages to a prompt, through the model's chat template."""

import inspect
import json
from typing import Any

from tprank.errors import InvalidRequest
from tprank.protocol.requests import Generate, quote

_TEMPLATE_OPTIONS = {"add_generation_prompt", "continue_final_message", "documents"}


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # A request sets the template's variables. It must not reach the renderer's own arguments, the template least.
        arguments = set(inspect.signature(tokenizer.apply_chat_template).parameters)
        self._reserved = (arguments - _TEMPLATE_OPTIONS) | {"messages", "conversations"}

    @property
    def exists(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def render(self, request: Generate) -> str:
        if not self.exists:
            raise InvalidRequest(
                "this model has no chat template; send a raw prompt, or serve it with --chat-template", "messages"
            )
        if not request.messages:
            raise InvalidRequest("is empty", "messages")
        for name in self._reserved.intersection(request.chat_template_kwargs):
            raise InvalidRequest(f"{name} is not a template variable", "chat_template_kwargs")
        if request.tools and "tools" not in str(self._tokenizer.chat_template):
            raise InvalidRequest("this model's chat template has no place for tools", "tools")
        messages = [_normalise(message, index) for index, message in enumerate(request.messages)]
        options = {"add_generation_prompt": not request.chat_template_kwargs.get("continue_final_message")}
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=request.tools or None, tokenize=False, **options | request.chat_template_kwargs
            )
        except Exception as error:  # a template is a program, and raises whatever its input provokes
            raise InvalidRequest(f"the chat template refused them: {str(error)[:200]!r}", "messages") from None
        return text


def _normalise(message: dict[str, Any], index: int) -> dict[str, Any]:
    def fault(text: str) -> InvalidRequest:
        return InvalidRequest(f"item {index}: {text}", "messages")

    if not isinstance(message.get("role"), str) or not message["role"]:
        raise fault("needs a 'role' string")
    content, calls = message.get("content"), message.get("tool_calls")
    if isinstance(content, list):
        for part in content:
            if not isinstance(part, dict):
                raise fault("a content part should be a map")
            if part.get("type") != "text":
                raise fault(f"this model takes only text, not a part {quote(part.get('type'))}")
            if not isinstance(part.get("text"), str):
                raise fault("a text part needs a 'text' string")
        content = "\n".join(part["text"] for part in content)
    elif content is None and calls:
        content = ""
    elif not isinstance(content, str):
        raise fault("'content' should be a string or a list of parts")
    message = message | {"content": content}
    if isinstance(calls, list):
        message["tool_calls"] = [_with_parsed_arguments(call) for call in calls]
    return message


def _with_parsed_arguments(call: Any) -> Any:
    """OpenAI sends a call's arguments as JSON text; templates expect the object."""
    try:
        return call | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
    except (TypeError, KeyError, ValueError, RecursionError):
        return call
