"""A reply that is worked out while its connection is watched: if that drops, the work is cancelled."""

import asyncio
import contextlib
import json
import logging
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tprank.client.results import Chunk, Completion
from tprank.errors import TprankError
from tprank.gateway import json_text
from tprank.gateway.errors import Refusal, refusal

log = logging.getLogger(__name__)

Json = dict[str, Any]
Events = AsyncGenerator[Json, None]
Work = Callable[[], AbstractAsyncContextManager[Json | Events]]

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_STRETCH_CHARACTERS = 2**16


class Reply(Response):
    """`work` gives one JSON body, or server-sent events. Until the first event, an error still gets its status."""

    def __init__(self, work: Work) -> None:
        super().__init__()
        self._work = work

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
        try:
            async with self._work() as answer:
                if isinstance(answer, dict):
                    return await _send_whole(answer, send)
                async with contextlib.aclosing(answer) as events:
                    async for event in events:
                        data = b"".join([stretch async for stretch in _encoded(event)])
                        if not streaming:
                            streaming = True
                            await send(_start(STREAM_HEADERS))
                        await send(_body(b"data: %b\n\n" % data, more=True))
                        await asyncio.sleep(0)  # nothing else here waits while a backlog of events goes out
            return await send(_body(b"data: [DONE]\n\n"))
        except Exception as error:
            if not isinstance(error, TprankError | Refusal):
                log.exception("a request failed")
            if streaming:
                return await send(last_event(refusal(error)))
            return await refusal(error).response()(scope, receive, send)


async def _send_whole(answer: Json, send: Send) -> None:
    stretches = [stretch async for stretch in _encoded(answer)]
    await send(_start([(b"content-type", b"application/json"), (b"content-length", b"%d" % sum(map(len, stretches)))]))
    for stretch in stretches[:-1]:
        await send(_body(stretch, more=True))
        await asyncio.sleep(0)
    await send(_body(stretches[-1]))


async def _encoded(value: Json) -> AsyncIterator[bytes]:
    """A value's text in stretches, between which the other connections are served."""
    stretch, size = [], 0
    for piece in json_text.pieces(value):
        stretch.append(piece)
        size += len(piece)
        if size >= _STRETCH_CHARACTERS:
            yield "".join(stretch).encode()
            stretch, size = [], 0
            await asyncio.sleep(0)
    yield "".join(stretch).encode()


def _start(headers: list[tuple[bytes, bytes]]) -> Message:
    return {"type": "http.response.start", "status": 200, "headers": headers}


def _body(data: bytes, more: bool = False) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}


def last_event(error: Refusal) -> Message:
    return _body(f"data: {json.dumps(error.body)}\n\n".encode())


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
