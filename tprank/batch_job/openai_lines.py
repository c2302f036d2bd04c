"""OpenAI's batch format: its input lines as requests, and completions as its output lines."""

from typing import Any

from tprank.batch_job.rows import Row
from tprank.client.results import Completion
from tprank.errors import InvalidRequest, TprankError
from tprank.protocol.requests import quote

_INPUT_OF = {"/v1/chat/completions": "messages", "/v1/completions": "prompt"}
_NO_EFFECT = {"model", "user", "metadata", "store", "service_tier", "prompt_cache_key", "safety_identifier"}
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


def request_fields(row: Row, flags: dict[str, Any]) -> dict[str, Any]:
    """The row's body in tprank's terms."""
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
    if "max_completion_tokens" in fields:
        limit = fields.pop("max_completion_tokens")
        if fields.setdefault("max_tokens", limit) != limit:
            raise InvalidRequest("means the same as max_tokens; give one of them", "max_completion_tokens")
    if isinstance(fields.get("messages"), list):
        fields["messages"] = [_with_known_role(message) for message in fields["messages"]]
    return fields


def _with_known_role(message: Any) -> Any:
    """`developer` is OpenAI's newer name for `system`, and chat templates don't know it."""
    is_developer = isinstance(message, dict) and message.get("role") == "developer"
    return message | {"role": "system"} if is_developer else message


def output_line(row: Row, outcome: Completion | TprankError, model: str, key: str) -> dict[str, Any]:
    """Ids come from `key` and `created` is 0, so that a line doesn't depend on the run that wrote it."""
    line = {"id": f"batch_req_{key}", "custom_id": str(row.id)}
    if isinstance(outcome, TprankError):
        error = {"code": type(outcome).__name__, "message": str(outcome), "param": outcome.field, "line": row.line}
        return line | {"response": None, "error": error}
    is_chat = _INPUT_OF[row.fields["url"]] == "messages"
    choices = [
        {"index": choice.index}
        | ({"message": {"role": "assistant", "content": choice.text}} if is_chat else {"text": choice.text})
        | {"logprobs": None, "finish_reason": choice.finish_reason}
        for choice in outcome.choices
    ]
    body = {
        "id": f"chatcmpl-{key}" if is_chat else f"cmpl-{key}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": 0,
        "model": model,
        "choices": choices,
        "usage": {
            "prompt_tokens": outcome.prompt_tokens,
            "completion_tokens": outcome.completion_tokens,
            "total_tokens": outcome.prompt_tokens + outcome.completion_tokens,
        },
    }
    return line | {"response": {"status_code": 200, "request_id": f"req_{key}", "body": body}, "error": None}
