"""Answers OpenAI's batch lines with the gateway's own handlers, which are slow to import."""

import copy
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic import Field

from tprank.batch_job.rows import RAW_WITH_SYSTEM, Answer, Row, with_system
from tprank.client.asynchronous import AsyncClient
from tprank.client.results import Completion
from tprank.client.session import Session
from tprank.errors import InvalidRequest
from tprank.openai_api.bodies import ChatBody, GenerationBody, RequestBody, validate
from tprank.openai_api.errors import ApiError
from tprank.openai_api.input_items import ResponsesBody
from tprank.openai_api.lanes import run_on_lane
from tprank.openai_api.routes import POSTS
from tprank.openai_api.upstream import ServedModel, Upstream
from tprank.protocol.faults import quote
from tprank.protocol.requests import ALIASES, Generate

_URLS = [url for url in POSTS if url.startswith("/v1/") and not url.startswith("/v1/messages")]
_NO_EFFECT = {*RequestBody.model_fields, "stream_options"} - {"prompt_cache_key"}
_OWN = Generate.model_fields.keys() - {"resume", "first_cache_tokens", "content_logprobs", "clip_max_tokens"}
"""What the body of a chat or a completion may have, even where its route has no such field."""
_FORMS = {"json_schema", "regex"}


class _LineChatBody(ChatBody):
    """A chat whose messages may be in any of the Python client's forms. The server checks them."""

    messages: list[dict[str, Any]] = Field(min_length=1, fail_fast=True)  # type: ignore[assignment]

    def conversation(self) -> list[dict[str, Any]]:
        return self.messages


@dataclass(frozen=True)
class LineRequest:
    """A line's checked body. `defaults` has the client's parameters for which its route has no field."""

    url: str
    body: RequestBody
    defaults: dict[str, Any]
    system: str | None
    size: int
    model: object  # it counts only on a server with adapters
    lora: str | None  # the job's adapter, for a line that names none

    @classmethod
    def of(cls, row: Row, flags: dict[str, Any], system: str | None) -> Self:
        for name in row.fields:
            if name not in ("method", "url", "body"):
                raise InvalidRequest(f"the row has {quote(name)}; parameters go in body, and your own data in metadata")
        url, given = row.fields.get("url"), row.fields.get("body")
        if row.fields.get("method", "POST") != "POST":
            raise InvalidRequest("the method should be POST", "method")
        if url not in _URLS:
            raise InvalidRequest(f"the url should be one of {', '.join(_URLS)}", "url")
        if not isinstance(given, dict):
            raise InvalidRequest("the body should be a JSON object", "body")
        if given.get("stream") is True:
            raise InvalidRequest("a batch line can't be streamed; leave this field out", "stream")
        kind = _LineChatBody if POSTS[url][0] is ChatBody else POSTS[url][0]
        fields = {name: value for name, value in given.items() if value is not None and name != "model"}
        beyond: dict[str, Any] = {}
        if issubclass(kind, GenerationBody):
            fields = {ALIASES.get(name, name): value for name, value in fields.items() if name not in _NO_EFFECT}
            beyond = {name: fields.pop(name) for name in (_OWN - kind.model_fields.keys()) & fields.keys()}
        silent = _applying({name: value for name, value in flags.items() if name != "lora"}, kind, fields)
        fields = {name: value for name, value in silent.items() if name in kind.model_fields} | fields
        beyond = {name: value for name, value in silent.items() if name not in kind.model_fields} | beyond
        return cls(
            url, _validated(kind, fields), beyond, system, len(row.canonical()), given.get("model"), flags.get("lora")
        )

    def _adapter(self, model: ServedModel) -> str | None:
        """A misspelt adapter's line must not get the base model's answer."""
        if isinstance(self.model, str) and self.model in model.adapters:
            return self.model
        if model.adapters and self.lora is None and self.model is not None:
            names = list(dict.fromkeys([model.info["served_model_name"], *model.names]))
            if self.model not in names:
                raise InvalidRequest(f"the model should be one of {', '.join(map(quote, names))}", "model")
        return self.lora

    def submit(self, session: Session, model: ServedModel) -> Future[Answer]:
        return run_on_lane("lines", self._answer(session, model))

    async def _answer(self, session: Session, model: ServedModel) -> Answer:
        if key := self.body.prompt_cache_key:  # such lines take their turns together, and have a cache scope a key
            session = session.for_caller("prompt_cache_key", repr(("batch", key)))
        session = copy.copy(session)
        session.lora = self._adapter(model)
        session.cohort = session.next_cohort()
        client = _LineClient(session, self.defaults, self.system)
        with self.body.naming_errors():
            body = await POSTS[self.url][1](Upstream(client, model, session.lora, session.cohort), self.body)
        assert isinstance(body, dict)
        usage = body["usage"]
        return Answer.generated(body, usage.get("prompt_tokens", usage.get("input_tokens")), client.completions)


def _applying(flags: dict[str, Any], kind: type[RequestBody], fields: dict[str, Any]) -> dict[str, Any]:
    """The flags that this body leaves room for, under its route's names."""
    has_schema = fields.keys() & {*_FORMS, "response_format", "text"}
    dropped = {*_FORMS} if has_schema or fields.get("tool_choice") not in (None, "auto", "none") else set()
    if kind is ResponsesBody:
        dropped |= {"n", "logprobs", "max_tokens", "truncate"}
        flags = flags | {"max_output_tokens": flags.get("max_tokens"), "truncation": flags.get("truncate") and "auto"}
    elif not issubclass(kind, GenerationBody):
        dropped = flags.keys() - {"truncate", "timeout", "cache_salt"}
    return {name: value for name, value in flags.items() if name not in dropped and value is not None}


def _validated(kind: type[RequestBody], fields: dict[str, Any]) -> RequestBody:
    try:
        return validate(kind, fields)
    except ApiError as error:
        fault = error.body["error"]
        raise InvalidRequest(str(fault["message"]).removeprefix(f"{fault['param']}: "), fault["param"]) from None


class _LineClient(AsyncClient):
    """Adds a line's `defaults` and --system to a handler's calls. Its answers don't tell what the cache held."""

    def __init__(self, session: Session, defaults: dict[str, Any], system: str | None) -> None:
        super().__init__(session)
        self._defaults, self._system = defaults, system
        self.completions: list[Completion] = []

    async def generate(self, prompt: Any, **params: Any) -> Any:
        if self._system is not None:
            raise InvalidRequest(RAW_WITH_SYSTEM, "prompt")
        return self._noted(await super().generate(prompt, **self._defaults | params))

    async def chat(self, messages: Any, **params: Any) -> Any:
        return self._noted(await super().chat(with_system(messages, self._system), **self._defaults | params))

    async def embed(self, *given: Any, **params: Any) -> Any:
        return await super().embed(*given, **self._defaults | params)

    async def rerank(self, *given: Any, **params: Any) -> Any:
        return await super().rerank(*given, **self._defaults | params)

    def _noted(self, result: Any) -> Any:
        if isinstance(result, list):
            return list(map(self._noted, result))
        self.completions.append(result)
        return replace(result, cached_tokens=0)
