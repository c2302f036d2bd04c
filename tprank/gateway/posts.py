"""A POST's way from its bytes to its reply."""

import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tprank.errors import TprankError
from tprank.gateway import json_text
from tprank.gateway.bodies import Common
from tprank.gateway.callers import Callers
from tprank.gateway.errors import Refusal, invalid
from tprank.gateway.lanes import Lanes, lane_for
from tprank.gateway.replies import Events, Json, Reply
from tprank.gateway.upstream import Connector, Upstream

B = TypeVar("B", bound=Common)
Handler = Callable[[Upstream, B], Coroutine[Any, Any, Json | Events]]
"""It may run on a lane. The events that it returns are read on the main loop, so all slow work comes before them."""

_NOT_AN_OBJECT = "the body should be a JSON object, sent with Content-Type: application/json"


class Posts:
    def __init__(self, connector: Connector) -> None:
        self._connector = connector
        self._callers, self._lanes = Callers(), Lanes()

    async def answer(self, request: Request, kind: type[B], handler: Handler[B]) -> Response:
        # A web page can send the other types to any address, without the browser's asking it first.
        media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        if not (media_type.startswith("application/") and media_type.endswith(("/json", "+json"))):
            raise Refusal(400, _NOT_AN_OBJECT)
        try:
            data = await request.body()
        except ClientDisconnect:
            raise Refusal(400, "the connection was closed within the body") from None
        return Reply(lambda: self._work(request.client.host if request.client else "", data, kind, handler))

    @contextlib.asynccontextmanager
    async def _work(
        self, address: str, data: bytes, kind: type[B], handler: Handler[B]
    ) -> AsyncIterator[Json | Events]:
        lane = lane_for(len(data))
        body = await self._lanes.run(lane, parse(kind, data))
        lane = lane or ("replies" if body.may_answer_at_length else None)
        try:
            with self._callers.share(address, body.end_user, len(body.prompts)) as caller:
                upstream = await self._connector.upstream(body.model, caller)
                yield await self._lanes.run(lane, handler(upstream, body))
        except TprankError as error:
            error.field = body.own_names().get(error.field or "", error.field)
            raise


async def parse(kind: type[B], data: bytes) -> B:
    fields = json_text.load(data)
    if not isinstance(fields, dict):
        raise Refusal(400, _NOT_AN_OBJECT)
    try:
        return kind.model_validate(fields)
    except ValidationError as error:
        raise invalid(error) from None
