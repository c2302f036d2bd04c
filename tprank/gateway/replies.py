"""A reply that is worked out while its connection is watched: if that drops, the work is cancelled."""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tprank.client.results import Chunk, Completion
from tprank.errors import TprankError
from tprank.gateway.errors import Refusal, json_response, refusal

log = logging.getLogger(__name__)

Json = dict[str, Any]
Events = AsyncGenerator[Json, None]

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Reply(Response):
    """`work` gives one JSON body, or server-sent events. Until the first event, an error still gets its status."""

    def __init__(self, work: Callable[[], Awaitable[Json | Events]], names: dict[str, str]) -> None:
        super().__init__()
        self._work, self._names = work, names

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def dropped() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(self._answer(scope, receive, send)), asyncio.create_task(dropped())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        streaming = False

        async def emit(data: str, last: bool = False) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": not last})

        try:
            answer = await self._work()
            if isinstance(answer, dict):
                return await json_response(answer)(scope, receive, send)
            async with contextlib.aclosing(answer) as events:
                async for event in events:
                    if not streaming:
                        streaming = True
                        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                    await emit(json.dumps(event, separators=(",", ":")))
            return await emit("[DONE]", last=True)
        except Exception as error:
            if isinstance(error, TprankError):
                error.field = self._names.get(error.field or "", error.field)
            elif not isinstance(error, Refusal):
                log.exception("a request failed")
            if streaming:
                return await emit(json.dumps(refusal(error).body), last=True)
            return await refusal(error).response()(scope, receive, send)


def heading(prefix: str, kind: str, model: str) -> Json:
    return {"id": f"{prefix}-{secrets.token_hex(12)}", "object": kind, "created": int(time.time()), "model": model}


def usage(results: Iterable[Completion | Chunk]) -> Json:
    counts = [(each.prompt_tokens or 0, each.completion_tokens or 0, each.cached_tokens or 0) for each in results]
    prompt, completion, cached = map(sum, zip(*counts, strict=True))
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    }
