"""/v1/chat/completions."""

from typing import Any

from tprank.client.results import Choice
from tprank.client.streams import AsyncStream
from tprank.gateway import logprobs, tools
from tprank.gateway.bodies import ChatBody
from tprank.gateway.replies import Events, Json, heading, usage
from tprank.gateway.tools import CallReader
from tprank.gateway.upstream import Upstream
from tprank.protocol.requests import TOOL_CALL_TAGS


async def chat(upstream: Upstream, body: ChatBody) -> Json | Events:
    info = upstream.model.info
    messages, params = _request(body, info.get("tools", False))
    if body.stream:
        head = heading("chatcmpl", "chat.completion.chunk", info["model"])
        return _events(upstream, body, head, upstream.client.stream_chat(messages, **params))
    result, choices = await upstream.client.chat(messages, **params), []
    for choice in result.choices:
        fields, message = await _read(upstream, body, choice, CallReader(body))
        content = message["content"] or (None if "tool_calls" in message else "")
        choices.append(fields | {"message": {"role": "assistant", **message, "content": content, "refusal": None}})
    return heading("chatcmpl", "chat.completion", info["model"]) | {"choices": choices, "usage": usage([result])}


def _request(body: ChatBody, template_has_tools: bool) -> tuple[list[Json], dict[str, Any]]:
    messages = [message.model_dump(exclude_none=True) for message in body.messages]
    # `developer` is OpenAI's newer name for `system`, and chat templates don't know it.
    messages = [message | {"role": "system"} if message["role"] == "developer" else message for message in messages]
    params = body.params()
    if schema := tools.forced_schema(body):
        params |= {"json_schema": schema}
    offered = [] if body.tool_choice == "none" else [tool.model_dump(exclude_none=True) for tool in body.tools]
    if not template_has_tools:
        return tools.spelled_out(messages, offered), params
    return messages, params | ({"tools": offered} if offered else {})


async def _read(upstream: Upstream, body: ChatBody, choice: Choice, reader: CallReader) -> tuple[Json, Json]:
    """A whole answer's or a chunk's own fields, and those of its message."""
    message: Json = {"content": reader.push(choice.text)}
    reason = choice.finish_reason
    if reason:
        rest, calls = reader.close()
        message["content"] += rest
        if calls:
            message["tool_calls"], reason = calls, "tool_calls" if reason == "stop" else reason
    details = None
    if choice.logprobs is not None:
        has_tools = body.tools and body.tool_choice != "none" and upstream.model.info.get("tools")
        kept: logprobs.Kept = "all" if not body.skip_special_tokens else TOOL_CALL_TAGS if has_tools else ()
        details = await logprobs.for_chat(upstream, await logprobs.of_answer(upstream, choice, kept))
    return {"index": choice.index, "logprobs": details, "finish_reason": reason}, message


async def _events(upstream: Upstream, body: ChatBody, head: Json, stream: AsyncStream) -> Events:
    readers: dict[int, CallReader] = {}
    async with stream:
        async for chunk in stream:
            if chunk.index not in readers:
                readers[chunk.index] = CallReader(body)
                opening = {"index": chunk.index, "delta": {"role": "assistant", "content": ""}}
                yield head | {"choices": [opening | {"logprobs": None, "finish_reason": None}]}
            fields, delta = await _read(upstream, body, chunk, readers[chunk.index])
            if "tool_calls" in delta:
                delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
            yield head | {"choices": [fields | {"delta": {name: value for name, value in delta.items() if value}}]}
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": usage([chunk])}
