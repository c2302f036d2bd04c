"""A POST's way from its bytes to its response, on which no request may hold up the others."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from tprank.errors import RequestTimeout, TprankError
from tprank.gateway.deployments import Connector, Deployments
from tprank.gateway.uploads import fields_of, read_form
from tprank.gateway.user_store import Counts
from tprank.gateway.users import KeyHolder, Users
from tprank.openai_api import json_text
from tprank.openai_api.bodies import NOT_AN_OBJECT, RequestBody, parse, validate
from tprank.openai_api.errors import ApiError
from tprank.openai_api.lanes import run_on_lane
from tprank.openai_api.responses import Events, Json, PlainText
from tprank.openai_api.routes import Handler
from tprank.openai_api.upstream import ServedModel, Upstream

T = TypeVar("T")
B = TypeVar("B", bound=RequestBody)

SHARES = 8
"""The most clients that one caller's single prompts count as; and again, its lists."""

STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_INLINE_BYTES = 2**15
_HUGE_BYTES = 2**20
_STRETCH_CHARACTERS = 2**16
_KEY_CHARACTERS = 1024


class Dispatcher:
    """Parses a body, runs its handler and sends the response.

    Slow work goes to a lane. Each kind has one, and so holds up only its like.
    """

    def __init__(self, deployments: Deployments, users: Users | None = None) -> None:
        self._deployments, self._users, self._callers = deployments, users, Callers()

    async def respond(self, request: Request, kind: type[B], handler: Handler[B]) -> Response:
        # A web page can send the other types to any address, without the browser's asking it first.
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if not (media_type.startswith("application/") and media_type.endswith(("/json", "+json"))):
            raise ApiError(400, NOT_AN_OBJECT)
        with _reading():
            data = await request.body()
        lane = None if len(data) <= _INLINE_BYTES else "large" if len(data) <= _HUGE_BYTES else "huge"

        async def work(send: Send) -> None:
            await self._work(_sender(request), await _run(lane, parse(kind, data)), lane, handler, send)

        return _WatchedResponse(work)

    async def respond_to_upload(
        self, request: Request, kind: type[B], handler: Handler[B], origins: Sequence[str]
    ) -> Response:
        with _reading():
            form = await read_form(request, origins)

        async def work(send: Send) -> None:
            try:
                await self._work(_sender(request), validate(kind, fields_of(form)), None, handler, send)
            finally:
                await form.close()

        return _WatchedResponse(work)

    async def _work(self, sender: KeyHolder | str, body: B, lane: str | None, handler: Handler[B], send: Send) -> None:
        lane = lane or ("replies" if body.may_answer_at_length else None)
        identity, has_begun = _identity(sender, body), False
        if isinstance(sender, KeyHolder):  # the server would share the cache with any user who sends the same salt
            body = body.model_copy(update={"cache_salt": None})

        async def noted(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        async def respond_from(connector: Connector, model: ServedModel) -> None:
            with self._counting(sender, connector.upstream(model, body.model, share, identity)) as upstream:
                answer = await _run(lane, handler(upstream, body))
                if isinstance(answer, dict):
                    await _send_whole([each async for each in _encoded(answer)], "application/json", noted)
                elif isinstance(answer, PlainText):
                    await _send_whole([answer.text.encode()], f"{answer.media_type}; charset=utf-8", noted)
                else:
                    await _send_events(answer, noted)

        with body.naming_errors(), self._callers.share(sender, body.end_user, len(body.prompts)) as share:
            await self._deployments.run(body.model, respond_from, lambda: has_begun)

    @contextlib.contextmanager
    def _counting(self, sender: KeyHolder | str, upstream: Upstream) -> Iterator[Upstream]:
        """Add what the model does to a user's usage, even if it is cancelled or times out. A refusal isn't counted."""
        if self._users is None or not isinstance(sender, KeyHolder):
            yield upstream
            return
        used, has_failed = upstream.cohort, False
        try:
            yield replace(upstream, own_pieces={})
        except TprankError as error:
            has_failed = not isinstance(error, RequestTimeout)
            raise
        finally:
            if used.prompt_tokens or (used.ran_model and not has_failed):
                counts = Counts(requests=1, prompt_tokens=used.prompt_tokens, generated_tokens=used.completion_tokens)
                self._users.count(sender.name, upstream.name, counts)


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except ClientDisconnect:
        raise ApiError(400, "the connection was closed before the body's end") from None


def _sender(request: Request) -> KeyHolder | str:
    """A user, or else the address that the gateway's own key came from."""
    return request.scope.get("user") or (request.client.host if request.client else "")


def _identity(sender: KeyHolder | str, body: RequestBody) -> str:
    """Whose cached prompts a request may reuse. A `prompt_cache_key` can be guessed, so it holds only at one address.

    The server goes by a `cache_salt` alone. It counts here for the calls that a handler makes without it. A user's
    salt only divides that user's own scope.
    """
    salt = getattr(body, "cache_salt", None)
    if isinstance(sender, KeyHolder):
        return repr(("user", sender.digest, salt))
    owner = ("key", body.prompt_cache_key[:_KEY_CHARACTERS]) if body.prompt_cache_key else ("user", body.end_user)
    return repr(("http", sender, owner, salt))


async def _run(lane: str | None, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on a lane's loop, or without a lane on this one. Cancelling the caller cancels it."""
    return await (work if lane is None else asyncio.wrap_future(run_on_lane(lane, work)))


class Callers:
    """Decides whose turns a request takes at the server.

    A caller is an address and a `user`. Several people may hide behind one, so a request gets turns of its own. But a
    caller's shares are few, or it would gain by opening more connections. Further requests join the lightest.
    A user's key is one person, who has one share whatever the request says.
    """

    def __init__(self) -> None:
        self._prompts: Counter[str] = Counter()  # open, by share

    @contextlib.contextmanager
    def share(self, sender: KeyHolder | str, user: str, prompts: int) -> Iterator[str]:
        """The name to send a request under, for as long as it is open."""
        if isinstance(sender, KeyHolder):
            yield f"{sender.digest} {prompts > 1}"
            return
        names = [f"{sender} {prompts > 1} {number} {user}" for number in range(SHARES)]
        name = min(names, key=self._prompts.__getitem__)
        self._prompts[name] += prompts
        try:
            yield name
        finally:
            self._prompts[name] -= prompts
            if not self._prompts[name]:
                del self._prompts[name]


class _WatchedResponse(Response):
    """A response that is worked out while its connection is watched: if that drops, the work is cancelled."""

    def __init__(self, work: Callable[[Send], Coroutine[Any, Any, None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def dropped() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = [asyncio.create_task(self._work(send)), asyncio.create_task(dropped())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()  # raises the work's error
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def _send_whole(stretches: list[bytes], media_type: str, send: Send) -> None:
    await send(_start([(b"content-type", media_type.encode()), (b"content-length", b"%d" % sum(map(len, stretches)))]))
    for stretch in stretches[:-1]:
        await send(body_message(stretch, more=True))
        await asyncio.sleep(0)
    await send(body_message(stretches[-1]))


async def _send_events(events: Events, send: Send) -> None:
    """Send server-sent events. The headers wait for the first, so that an error before it still gets its status."""
    started, last = False, b""
    async with contextlib.aclosing(events):
        async for event in events:
            data = b"".join([stretch async for stretch in _encoded(event)])
            if not started:
                started = True
                await send(_start(STREAM_HEADERS))
            # The Responses and Messages APIs name each event, and end on one of them.
            name, last = (
                (b"event: %b\n" % event["type"].encode(), b"") if "type" in event else (b"", b"data: [DONE]\n\n")
            )
            await send(body_message(b"%bdata: %b\n\n" % (name, data), more=True))
            await asyncio.sleep(0)  # nothing else here waits while a backlog of events goes out
    await send(body_message(last))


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


def body_message(data: bytes, more: bool = False) -> Message:
    return {"type": "http.response.body", "body": data, "more_body": more}
