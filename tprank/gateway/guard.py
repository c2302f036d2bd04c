"""What every request passes first: the API key, and the limit on its size."""

import hashlib
import secrets

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tprank.gateway.errors import Refusal

BODY_BYTES = 32 * 2**20
_TOO_LARGE = f"the body has more than the limit of {BODY_BYTES:,} bytes"


class Guard:
    def __init__(self, app: ASGIApp, key: str | None) -> None:
        self._app = app
        self._digest = None if key is None else _digest(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        if refused := self._check(scope["path"], Headers(scope=scope)):
            return await refused.response()(scope, receive, send)
        size = 0

        async def counted() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > BODY_BYTES:
                raise HTTPException(413, _TOO_LARGE)
            return message

        return await self._app(scope, counted, send)

    def _check(self, path: str, headers: Headers) -> Refusal | None:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        if self._digest and path != "/health":
            matches = secrets.compare_digest(_digest(key.strip()), self._digest)
            if not matches or scheme.lower() != "bearer":
                return Refusal(
                    401, "the API key is missing or wrong; send `Authorization: Bearer KEY`", code="invalid_api_key"
                )
        length = headers.get("content-length", "")
        return Refusal(413, _TOO_LARGE) if length.isdecimal() and int(length) > BODY_BYTES else None


def _digest(key: str) -> bytes:
    """Digests have one length, so comparing them tells nothing of the key's."""
    return hashlib.sha256(key.encode()).digest()
