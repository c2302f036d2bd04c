"""OpenAI's batch lines: which rows are such, and their output lines."""

from typing import Any

from tprank.batch_job.rows import Json, Row
from tprank.errors import TprankError
from tprank.openai_api.errors import ApiError

POOLING_URLS = ("/v1/embeddings", "/v1/rerank")


def is_openai(fields: dict[str, Any]) -> bool:
    """Whether a JSON object has two of the marks of OpenAI's lines. Users' own data often has a `body` or a `url`."""
    is_route = isinstance(url := fields.get("url"), str) and url.startswith("/v1/")
    return ("custom_id" in fields) + isinstance(fields.get("body"), dict) + is_route >= 2


def output_record(row: Row, outcome: Json | TprankError, key: str) -> Json:
    """A row's output line, up to tprank's own keys. `key` stands for the random parts of OpenAI's ids."""
    record = {"id": f"batch_req_{key}", "custom_id": str(row.id)}
    if isinstance(outcome, TprankError):
        error = {
            "code": type(outcome).__name__,
            "message": ApiError.of(outcome).body["error"]["message"],
            "param": outcome.field,
            "line": row.line,
        }
        return record | {"response": None, "error": error}
    body: Json = _keyed(outcome, key) | {name: 0 for name in ("created", "created_at") if name in outcome}
    if "output" in body:
        body["output"] = [_keyed(item, f"{key}{number}") for number, item in enumerate(body["output"])]
    return record | {"response": {"status_code": 200, "request_id": f"req_{key}", "body": body}, "error": None}


def _keyed(item: Json, key: str) -> Json:
    return item | {"id": item["id"].rstrip("0123456789abcdef") + key} if "id" in item else item


def response_choices(response: Json) -> list[Json]:
    """The `text` and `finish_reason` of each choice in an output line's `response`."""
    body = response["body"]
    if "output" in body:
        parts = [part for item in body["output"] if item["type"] == "message" for part in item["content"]]
        reason = "length" if body["status"] == "incomplete" else "stop"
        return [{"text": "".join(part["text"] for part in parts), "finish_reason": reason}]
    return [
        {"text": one["message"]["content"] if "message" in one else one["text"], "finish_reason": one["finish_reason"]}
        for one in body.get("choices", ())
    ]
