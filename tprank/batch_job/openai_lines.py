"""OpenAI's batch lines: which rows are such, their requests in tprank's terms, and their answers in OpenAI's."""

from typing import Any

from pydantic import ValidationError

from tprank.batch_job.rows import Row
from tprank.client.results import Completion
from tprank.errors import InvalidRequest, TprankError
from tprank.openai_api.requests import NeutralChatFields, RequestBody, for_template
from tprank.openai_api.responses import Json, choice_entry, heading, usage
from tprank.protocol.requests import explain, quote

_INPUT_OF = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
_NO_EFFECT = {*RequestBody.model_fields, "parallel_tool_calls", "stream_options"}  # a line has no tools or stream
_ONLY_AS: dict[str, Any] = {
    "best_of": 1,
    "echo": False,
    "logprobs": False,
    "response_format": {"type": "text"},
    "stream": False,
    "suffix": "",
    "tool_choice": "none",
    "tools": [],
    "top_logprobs": 0,
}
"""Parameters whose other values ask for an answer that these output lines can't give."""


def is_openai(fields: dict[str, Any]) -> bool:
    """Whether a JSON object has two of the marks of OpenAI's lines. Users' own data often has a `body` or a `url`."""
    is_route = isinstance(url := fields.get("url"), str) and url.startswith("/v1/")
    return ("custom_id" in fields) + isinstance(fields.get("body"), dict) + is_route >= 2


def request_fields(row: Row, flags: dict[str, Any]) -> dict[str, Any]:
    """The body of an OpenAI batch line in tprank's terms."""
    for name in row.fields:
        if name not in ("method", "url", "body"):
            raise InvalidRequest(f"the row has {quote(name)}; parameters go in body, and your own data in metadata")
    url, body = row.fields.get("url"), row.fields.get("body")
    if row.fields.get("method", "POST") != "POST":
        raise InvalidRequest("should be POST", "method")
    if not isinstance(url, str) or url not in _INPUT_OF:
        raise InvalidRequest(f"should be {' or '.join(_INPUT_OF)}", "url")
    if not isinstance(body, dict):
        raise InvalidRequest("should be a JSON object", "body")
    fields = {name: value for name, value in body.items() if value is not None and name not in _NO_EFFECT}
    if _INPUT_OF[url] not in fields:
        raise InvalidRequest(f"is required by {url}", _INPUT_OF[url])
    for name, neutral in _ONLY_AS.items():
        value = fields.pop(name, flags.get(name, neutral))
        if value != neutral or type(value) is not type(neutral):
            raise InvalidRequest("is not supported in OpenAI batch lines; leave it out", name)
    try:
        NeutralChatFields.model_validate({name: fields.pop(name, None) for name in NeutralChatFields.model_fields})
    except ValidationError as error:
        raise InvalidRequest(*explain(error)) from None
    if "max_completion_tokens" in fields:
        limit = fields.pop("max_completion_tokens")
        if fields.setdefault("max_tokens", limit) != limit:
            raise InvalidRequest("means the same as max_tokens; give one of them", "max_completion_tokens")
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [for_template(message) for message in fields["messages"]]
    return fields


def output_record(row: Row, outcome: Completion | TprankError, model: str, key: str) -> Json:
    """A row's output line, up to tprank's own keys. `key` stands for the random parts of OpenAI's ids."""
    record = {"id": f"batch_req_{key}", "custom_id": str(row.id)}
    if isinstance(outcome, TprankError):
        error = {"code": type(outcome).__name__, "message": str(outcome), "param": outcome.field, "line": row.line}
        return record | {"response": None, "error": error}
    is_chat = row.fields["url"] == "/v1/chat/completions"
    choices = [
        choice_entry(one, {"message": {"role": "assistant", "content": one.text}} if is_chat else {"text": one.text})
        for one in outcome.choices
    ]
    body = heading("chat.completion" if is_chat else "text_completion", model, key)
    body |= {"choices": choices, "usage": usage([outcome], with_cached=False)}
    return record | {"response": {"status_code": 200, "request_id": f"req_{key}", "body": body}, "error": None}


def response_choices(response: Json) -> list[Json]:
    """The `text` and `finish_reason` of each choice in an output line's `response`."""
    return [
        {"text": one["message"]["content"] if "message" in one else one["text"], "finish_reason": one["finish_reason"]}
        for one in response["body"].get("choices", ())
    ]
