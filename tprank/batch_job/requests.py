"""Turns a row and the command's flags into a request."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from tprank.batch_job.rows import Kind, Row
from tprank.client import encoding
from tprank.errors import InvalidRequest
from tprank.openai_api.requests import NeutralChatFields, RequestBody, for_template
from tprank.protocol.requests import Generate, explain, quote, suggestion

_ALIASES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
_FIELDS = (Generate.model_fields.keys() - {"stream", "resume", "first_cache_tokens"}) | _ALIASES.keys()
_ROW_KEYS = sorted(_FIELDS | {"id", "metadata"})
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


@dataclass(frozen=True)
class RequestBuilder:
    flags: dict[str, Any] = field(default_factory=dict)
    raw: bool = False
    system: str | None = None

    def describe(self) -> dict[str, Any]:
        """The flags that shape an answer. A timeout doesn't, so a rerun may have another."""
        given = {"seed": 0} | self.flags | {"raw": self.raw or None, "system": self.system, "timeout": None}
        return {name: value for name, value in given.items() if value is not None}

    def build(self, row: Row, has_template: bool) -> encoding.Request:
        """A row's request. Raises InvalidRequest if the row can't be sent."""
        if row.fault:
            raise row.fault
        own = _openai_fields(row, self.flags) if row.kind is Kind.OPENAI else row.fields
        for name in own:
            if name not in _FIELDS:
                advice = suggestion(name.lower(), _ROW_KEYS) or '; put your own data under "metadata"'
                raise InvalidRequest(f"is not a parameter{advice}", quote(name)[1:-1])
        overridden = {_ALIASES.get(name, name) for name in own}
        fields = {name: value for name, value in self.flags.items() if name not in overridden}
        fields |= {"seed": _derived_seed(self.flags.get("seed", 0), row.id)} | own
        if fields.get("prompt") == "":
            raise InvalidRequest("is empty", "prompt")
        if row.kind is Kind.PLAIN and has_template and not self.raw:
            fields["messages"] = [{"role": "user", "content": fields.pop("prompt")}]
        if self.system is not None:
            if "prompt" in fields:
                raise InvalidRequest("is raw text, which can't take --system; give messages instead", "prompt")
            fields["messages"] = self._with_system(fields.get("messages"))
        source: dict[str, Any] = {name: fields.pop(name) for name in ("prompt", "messages") if name in fields}
        return encoding.generation(source, fields, None)

    def _with_system(self, messages: Any) -> Any:
        """The messages with --system's first. A row's own system message wins, as its parameters do."""
        match messages:
            case [{"role": role}, *_] if role != "system":
                return [{"role": "system", "content": self.system}, *messages]
        return messages


def _derived_seed(seed: int, row_id: str | int) -> int:
    """A row's seed, of 53 bits so that any JSON reader keeps it. The ids 7 and "7" are one, as in a CSV file."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{row_id}".encode()).digest()[:8]) >> 11


def _openai_fields(row: Row, flags: dict[str, Any]) -> dict[str, Any]:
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
