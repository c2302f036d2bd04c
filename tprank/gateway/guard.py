"""The middleware round every request: the API key, the limit on a body's size, and errors in OpenAI's shape."""

import asyncio
import contextlib
import hashlib
import json
import logging
import secrets
from collections.abc import Mapping

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tprank.errors import TprankError
from tprank.gateway.dispatch import STREAM_HEADERS, body_message
from tprank.openai_api.errors import ApiError
from tprank.openai_api.responses import Json

log = logging.getLogger(__name__)

BODY_BYTES = 32 * 2**20
_TOO_LARGE = f"the body has more than the limit of {BODY_BYTES:,} bytes"
_BAD_KEY = "the API key is missing or wrong; send `Authorization: Bearer KEY`"


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A small response in ASCII, which can also carry the lone surrogate that an error quotes."""
    return Response(json.dumps(body, separators=(",", ":")), status, headers, "application/json")


class Guard:
    """Checks a request, and answers any exception: with its status, or as the last event of a stream that has begun.

    Each open request has an entry in `deadlines`. A gateway that has to stop lets them expire, since uvicorn would give
    a bare 500 or cut the connection.
    """

    def __init__(self, app: ASGIApp, key: str | None, deadlines: set[asyncio.Timeout]) -> None:
        self._app, self._deadlines = app, deadlines
        self._digest = None if key is None else _digest(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        size, sent_headers, deadline = 0, None, asyncio.timeout(None)
        events = 0  # a stream sends each in a message of its own

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > BODY_BYTES:
                raise ApiError(413, _TOO_LARGE)
            return message

        async def noted(message: Message) -> None:
            nonlocal sent_headers, events
            headers = message.get("headers", sent_headers)  # as they are before CORS adds to them
            await send(message)
            sent_headers = headers
            events += "body" in message

        try:
            self._check(scope["path"], Headers(scope=scope))
            async with deadline:
                self._deadlines.add(deadline)
                try:
                    await self._app(scope, counted, noted)
                finally:
                    self._deadlines.remove(deadline)
        except Exception as cause:
            error = _api_error(cause, deadline.expired())
            with contextlib.suppress(asyncio.CancelledError):  # uvicorn's last resort, if the client doesn't read
                if sent_headers is None:
                    await json_response(error.body, error.status, error.headers)(scope, receive, send)
                elif sent_headers == STREAM_HEADERS:
                    await send(body_message(_error_event(error, scope["path"], events)))

    def _check(self, path: str, headers: Headers) -> None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._digest and path != "/health":
            matches = secrets.compare_digest(_digest(key.strip()), self._digest)
            if not matches or scheme.lower() != "bearer":
                raise ApiError(401, _BAD_KEY, code="invalid_api_key")
        length = headers.get("content-length", "")
        if length.isdecimal() and int(length) > BODY_BYTES:
            raise ApiError(413, _TOO_LARGE)


def _digest(key: str) -> bytes:
    """A key's digest. Digests have one length, so comparing them tells nothing of the key's."""
    return hashlib.sha256(key.encode()).digest()


def _error_event(error: ApiError, path: str, number: int) -> bytes:
    """The end of a stream. The Responses API names and numbers each event, and has the error's fields in it."""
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
