"""The deployments behind the gateway."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from tprank.client import discovery
from tprank.client.asynchronous import AsyncClient
from tprank.client.session import Session
from tprank.errors import TprankError
from tprank.openai_api.responses import ApiError
from tprank.openai_api.upstream import Model, Upstream
from tprank.protocol.endpoint import READY
from tprank.protocol.requests import quote
from tprank.protocol.wire import Body

T = TypeVar("T")

_FRESH_SECONDS = 5.0  # a gateway may outlive its deployment, and meet another under the same name
_PROBE_SECONDS = 10.0
_OTHERS_SECONDS = 2.0  # how long a question about all deployments waits for one that is silent


class Connector:
    """The connections to one deployment. Questions about it have their own, where no upload is ahead of them."""

    def __init__(self, target: Path | str, name: str | None) -> None:
        self._client, self._probe = AsyncClient(target), Session(target, None)
        self._name, self.label = name, target.stem if isinstance(target, Path) else target
        self._model: Model | None = None
        self._refresh: asyncio.Task[Model] | None = None
        self._refreshed = 0.0
        self.restarts = 0

    @property
    def last_name(self) -> str | None:
        """The name of the model that the deployment last served."""
        return self._model.info["model"] if self._model else None

    async def upstream(self, caller: str) -> Upstream:
        return Upstream(self._client.for_caller(caller), await self.model())

    async def model(self) -> Model:
        """The model being served. Under load it is refreshed before anyone waits."""
        model, age = self._model, time.monotonic() - self._refreshed
        if model is None or age > _FRESH_SECONDS / 3:
            if self._refresh is None or self._refresh.done():
                self._refresh = asyncio.create_task(self._learn())
                self._refresh.add_done_callback(lambda task: task.cancelled() or task.exception())  # nobody may wait
            if model is None or age > _FRESH_SECONDS:
                model = await asyncio.shield(self._refresh)
        return model

    async def _learn(self) -> Model:
        info = await asyncio.wrap_future(self._probe.ask("info"))
        info["model"] = self._name or info["model"]
        if self._model is None or self._model.info["fingerprint"] != info["fingerprint"]:
            self._model = Model(info)
        self._model.info, self._refreshed = info, time.monotonic()
        return self._model

    async def takes_requests(self) -> bool:
        stats = await self._ask_if_ready(lambda: self._probe.ask("stats"))
        return stats is not None and not stats["draining"]

    async def stats(self) -> Body | None:
        return await self._ask_if_ready(self._probe.stats)

    async def _ask_if_ready(self, ask: Callable[[], Future[Body]]) -> Body | None:
        """A probe's answer, if it comes. A probe must not wait for replicas that are starting."""
        assert self._probe.location is not None
        with contextlib.suppress(TprankError):  # without an endpoint file, only asking the replicas tells
            endpoint = discovery.read(self._probe.location)
            self.restarts = endpoint.restarts
            if all(replica.state != READY for replica in endpoint.replicas):
                return None
        with contextlib.suppress(TprankError, TimeoutError):
            return await asyncio.wait_for(asyncio.wrap_future(ask()), _PROBE_SECONDS)
        return None

    async def close(self) -> None:
        await asyncio.gather(self._client.close(), asyncio.to_thread(self._probe.close))


class Deployments:
    """Routes a request by its `model`. A deployment that is down holds up only its own."""

    def __init__(self, targets: Sequence[Path | str], name: str | None) -> None:
        self.connectors = [Connector(target, name) for target in targets]

    async def upstream(self, name: str | None, caller: str) -> Upstream:
        only = self.connectors[0] if len(self.connectors) == 1 else None
        if name is None and not only:
            raise ApiError(400, "model: is required, since this server has several", "model")
        if connector := only or await self._find(name):
            upstream = await connector.upstream(caller)
            if name in (None, upstream.model.info["model"]):
                return upstream
        names = [connector.last_name for connector in self.connectors]
        message = f"there is no model {quote(name)} here; this server has {', '.join(map(repr, filter(None, names)))}"
        if not all(names):
            raise ApiError(503, f"{message}, and a deployment that has never answered", "model")
        raise ApiError(404, message, "model", "model_not_found")

    async def models(self) -> list[Model]:
        """The models of the deployments that answer."""
        if len(self.connectors) == 1:
            return [await self.connectors[0].model()]
        return list(filter(None, await asyncio.gather(*(self._soon(each.model()) for each in self.connectors))))

    async def takes_requests(self) -> bool:
        """Whether any does."""
        asked = [asyncio.ensure_future(connector.takes_requests()) for connector in self.connectors]
        for answer in asyncio.as_completed(asked):
            if await answer:
                return True
        return False

    async def stats(self) -> list[Body | None]:
        if len(self.connectors) == 1:
            return [await self.connectors[0].stats()]
        return await asyncio.gather(*(self._soon(connector.stats()) for connector in self.connectors))

    async def _find(self, name: str | None) -> Connector | None:
        if known := next((each for each in self.connectors if each.last_name == name), None):
            return known
        for answer in asyncio.as_completed([self._soon(connector.model()) for connector in self.connectors]):
            if (model := await answer) and model.info["model"] == name:
                break
        return next((each for each in self.connectors if each.last_name == name), None)

    @staticmethod
    async def _soon(question: Awaitable[T]) -> T | None:
        with contextlib.suppress(TprankError, TimeoutError):
            return await asyncio.wait_for(question, _OTHERS_SECONDS)
        return None
