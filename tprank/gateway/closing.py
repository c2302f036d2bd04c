"""The end of requests that are still open when the gateway has to stop."""

import asyncio
import contextlib

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tprank.gateway.errors import Refusal
from tprank.gateway.replies import STREAM_HEADERS, last_event


class Closing:
    """Gives them an error in OpenAI's shape, where uvicorn would give a bare 500 or cut the connection."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._open: set[asyncio.Timeout] = set()

    def give_up(self) -> None:
        for limit in self._open:
            limit.reschedule(asyncio.get_running_loop().time())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = None

        async def noted(message: Message) -> None:
            nonlocal headers
            await send(message)
            headers = message.get("headers", headers)

        try:
            async with asyncio.timeout(None) as limit:
                self._open.add(limit)
                return await self._app(scope, receive, noted)
        except TimeoutError:
            if not limit.expired():
                raise
        finally:
            self._open.discard(limit)
        refusal = Refusal(503, "the server stopped before this request was done")
        with contextlib.suppress(asyncio.CancelledError):  # uvicorn's last resort, if the client doesn't read
            if headers is None:
                await refusal.response()(scope, receive, send)
            elif headers == STREAM_HEADERS:
                await send(last_event(refusal))
        return None
