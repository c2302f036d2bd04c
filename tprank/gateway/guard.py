"""The middleware round every request: the API key, the limit on a body's size, and errors in the API's shape."""

import asyncio
import contextlib
import json
import logging
import threading
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tprank.errors import TprankError
from tprank.gateway.dispatch import STREAM_HEADERS, body_message
from tprank.gateway.uploads import UPLOAD_BYTES
from tprank.gateway.user_store import key_digest
from tprank.gateway.users import KeyHolder, Users
from tprank.openai_api.errors import ApiError
from tprank.openai_api.responses import Json
from tprank.openai_api.routes import UPLOADS

log = logging.getLogger(__name__)

BODY_BYTES = 32 * 2**20
_BAD_KEY = "the API key is missing or wrong; send `Authorization: Bearer KEY`, or `x-api-key: KEY`"


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A small response in ASCII, which can also carry the lone surrogate that an error quotes."""
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")


class Guard:
    """Checks a request, and answers any exception: with its status, or as the last event of a stream that has begun.

    Each open request has an entry in `deadlines`. A gateway that has to stop lets them expire, since uvicorn would give
    a bare 500 or cut the connection. Once it is `retired`, each response tells its client to connect anew.
    """

    def __init__(
        self,
        app: ASGIApp,
        key: str | None,
        deadlines: set[asyncio.Timeout],
        users: Users | None = None,
        retired: threading.Event | None = None,
    ) -> None:
        self._app, self._deadlines, self._users, self._retired = app, deadlines, users, retired
        self._digest = None if key is None else key_digest(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        size, sent_headers, deadline = 0, None, asyncio.timeout(None)
        holder = None
        limit = UPLOAD_BYTES if scope["path"] in UPLOADS else BODY_BYTES
        events = 0  # a stream sends each in a message of its own

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > limit:
                raise _too_large(limit)
            return message

        async def noted(message: Message) -> None:
            nonlocal sent_headers, events
            headers = message.get("headers", sent_headers)  # as they are before CORS adds to them
            if "headers" in message and self._retired and self._retired.is_set():
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            await send(message)
            sent_headers = headers
            events += "body" in message

        try:
            holder = scope["user"] = await self._admit(scope["path"], headers := Headers(scope=scope))
            length = headers.get("content-length", "")
            if length.isdecimal() and int(length) > limit:
                raise _too_large(limit)
            async with deadline:
                self._deadlines.add(deadline)
                try:
                    with self._watching(holder, deadline):
                        await self._app(scope, counted, noted)
                finally:
                    self._deadlines.remove(deadline)
        except Exception as cause:
            error = _api_error(cause, deadline.expired())
            if holder and self._users and not self._users.admits(holder):
                error = ApiError(401, "the API key has been revoked", code="invalid_api_key")
            with contextlib.suppress(asyncio.CancelledError):  # uvicorn's last resort, if the client doesn't read
                if sent_headers is None:
                    body = error.anthropic_body if speaks_anthropic(scope) else error.body
                    await json_response(body, error.status, error.headers)(scope, receive, noted)
                elif sent_headers == STREAM_HEADERS:
                    await send(body_message(_error_event(error, scope["path"], events)))

    async def _admit(self, path: str, headers: Headers) -> KeyHolder | None:
        """The user who sent the request; None for the gateway's own key, or where none is needed."""
        if path == "/health" or not (self._digest or self._users):
            return None
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        keys = [bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        # Digests have one length, and comparing them tells nothing of a key.
        digests = [key_digest(key.strip()) for key in keys if key]
        if self._digest in digests:
            return None
        if digests and self._users and (holder := await self._users.holder_of(digests)):
            return holder
        raise ApiError(401, _BAD_KEY, code="invalid_api_key")

    def _watching(self, holder: KeyHolder | None, deadline: asyncio.Timeout) -> contextlib.AbstractContextManager[None]:
        if self._users is None or holder is None:
            return contextlib.nullcontext()
        return self._users.watching(holder, lambda: expire(deadline))


def _too_large(limit: int) -> ApiError:
    return ApiError(413, f"the body has more than the limit of {limit:,} bytes")


def expire(deadline: asyncio.Timeout) -> None:
    if not deadline.expired():
        deadline.reschedule(asyncio.get_running_loop().time())


def speaks_anthropic(scope: Scope) -> bool:
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def _error_event(error: ApiError, path: str, number: int) -> bytes:
    """The end of a stream. The Responses API names and numbers each event, and has the error's fields in it."""
    if path == "/v1/messages":
        return f"event: error\ndata: {json.dumps(error.anthropic_body)}\n\n".encode()
    if path != "/v1/responses":
        return f"data: {json.dumps(error.body)}\n\n".encode()
    fields = error.body["error"] | error.body | {"type": "error", "sequence_number": number}
    return f"event: error\ndata: {json.dumps(fields)}\n\n".encode()


def _api_error(error: Exception, is_stopping: bool) -> ApiError:
    if is_stopping:
        return ApiError(503, "the server stopped before this request was done")
    if isinstance(error, ApiError | TprankError):
        return error if isinstance(error, ApiError) else ApiError.of(error)
    log.error("a request failed", exc_info=error)
    return ApiError(500, f"the gateway failed on this request ({type(error).__name__}); see its log")
