"""The deployments behind the gateway."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import TypeVar

from tprank.client import discovery
from tprank.client.asynchronous import AsyncClient
from tprank.client.calls import Cohort, Replaced
from tprank.client.session import Session
from tprank.errors import ServerUnavailable, TprankError
from tprank.openai_api.errors import ApiError
from tprank.openai_api.upstream import ServedModel, Upstream
from tprank.protocol.endpoint import READY
from tprank.protocol.faults import quote
from tprank.protocol.wire import Body

T = TypeVar("T")

_FRESH_SECONDS = 5.0  # a gateway may outlive its deployment, and meet another under the same name
_PROBE_SECONDS = 10.0
_PROMPT_SECONDS = 0.5
_OTHERS_SECONDS = 2.0  # how long a question about all deployments waits for one that is silent


class Connector:
    """The connections to one deployment. Questions about it have their own, where no upload is ahead of them."""

    def __init__(self, target: Path | str, name: str | None, label: str) -> None:
        self._session, self._probe = Session(target, None), Session(target, None)
        self._name, self.label = name, label
        self.last_model: ServedModel | None = None  # it stays known after the deployment has stopped
        self.is_down = False  # whether the last question found it gone or draining
        self._refresh: asyncio.Task[ServedModel] | None = None
        self._asked = self._learned = -math.inf
        self.restarts = 0

    @property
    def is_silent(self) -> bool:
        """Whether a question has long gone unanswered: the deployment is loading, in a long step, or stalled."""
        is_asking = self._refresh is not None and not self._refresh.done()
        return is_asking and time.monotonic() - self._asked >= _OTHERS_SECONDS

    def upstream(self, model: ServedModel, name: str | None, share: str, identity: str) -> Upstream:
        """The way to the deployment that serves `model`, and to no other that takes its place."""
        session = self._session.for_caller(share, identity)
        session.cohort = Cohort(model.info["deployment"], is_pinned=True)
        session.lora = name if name in model.adapters else None
        return Upstream(AsyncClient(session), model, session.lora, session.cohort)

    async def model(self) -> ServedModel:
        """The model being served. Under load it is refreshed before anyone waits."""
        self.refresh()
        if self.last_model and self._is_fresh():
            return self.last_model
        return await asyncio.shield(self.refresh(age=0))

    def refresh(self, age: float = _FRESH_SECONDS / 3) -> asyncio.Task[ServedModel]:
        """The latest question about the model, which is a new one if the last was answered and is older than `age`."""
        if self._refresh is None or (self._refresh.done() and time.monotonic() - self._asked >= age):
            self._asked, self._refresh = time.monotonic(), asyncio.create_task(self._learn())
            self._refresh.add_done_callback(lambda task: task.cancelled() or task.exception())  # nobody may wait
        return self._refresh

    async def survey(self) -> None:
        """Bring what is known up to date, unless the deployment is silent."""
        question = self.refresh()
        if not self._is_fresh():
            await asyncio.wait([question], timeout=max(0, self._asked + _OTHERS_SECONDS - time.monotonic()))

    async def look_again(self) -> None:
        """Learn of a successor that has just taken over, if the deployment answers promptly."""
        await asyncio.wait([self.refresh(age=0)], timeout=_PROMPT_SECONDS)

    async def await_successor(self, model: ServedModel) -> None:
        for _ in range(2):  # a question that is under way may have been answered before the swap
            if self.last_model is model:
                await asyncio.shield(self.refresh(age=0))

    async def has_left(self, model: ServedModel) -> bool:
        """Whether the deployment that served `model` has stopped, is draining, or has been replaced."""
        await asyncio.wait([self.refresh(age=0)], timeout=_OTHERS_SECONDS)
        return self.is_down or self.last_model is not model

    def _is_fresh(self) -> bool:
        return time.monotonic() - self._learned <= _FRESH_SECONDS

    async def _learn(self) -> ServedModel:
        try:
            info = await asyncio.wrap_future(self._probe.ask("info"))
            discovery.require_release(info["version"])
        except TprankError:
            self.is_down, self._learned = True, -math.inf
            raise
        info["model"] = self._name or info["served_model_name"]
        if self.last_model is None or self.last_model.info["deployment"] != info["deployment"]:
            self.last_model = ServedModel(info, aliases=() if self._name else self._aliases())
        self.last_model.info, self.is_down, self._learned = info, info["draining"], time.monotonic()
        return self.last_model

    def _aliases(self) -> list[str]:
        endpoint = self._probe.connection().routes.endpoint
        return endpoint.served_names[1:] if endpoint else []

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
        await asyncio.gather(asyncio.to_thread(self._session.close), asyncio.to_thread(self._probe.close))


class Deployments:
    """Routes a request by its `model`. A deployment that is down holds up only its own.

    Deployments of one name are twins, of which the first that is up answers. They must have the same weights.
    """

    def __init__(self, targets: Sequence[Path | str], name: str | None) -> None:
        stems = [target.stem if isinstance(target, Path) else target for target in targets]
        self.connectors = [
            Connector(target, name, stem if stems.count(stem) == 1 else str(target))
            for target, stem in zip(targets, stems, strict=True)
        ]
        self._answered: dict[str, object] = {}  # the weights that each name last stood for

    async def find(self, name: str | None) -> tuple[Connector, ServedModel]:
        """The deployment that is to answer for this name, and its model."""
        only = self.connectors[0] if len(self.connectors) == 1 else None
        if name is None and not only:
            raise ApiError(400, "model: a model's name is required, since this server has several", "model")
        if connector := only or await self._best(name):
            model = await connector.model()
            if name is not None and not self._named(name):
                await connector.look_again()
                model = await connector.model()
            if name is None or connector in self._named(name):
                self._check_twins(name or model.info["model"], model)
                return connector, model
        known = (each.last_model.names if each.last_model else [""] for each in self.connectors)
        names = dict.fromkeys(name for own in known for name in own)
        message = f"there is no model {quote(name)} here; this server has {', '.join(map(repr, filter(None, names)))}"
        if not all(names):
            raise ApiError(503, f"{message}, and a deployment that has never answered", "model")
        raise ApiError(404, message, "model", "model_not_found")

    async def run(
        self, name: str | None, work: Callable[[Connector, ServedModel], Awaitable[None]], has_begun: Callable[[], bool]
    ) -> None:
        """Do a request's work. If its deployment leaves before the response has begun, a twin or successor does it."""
        connector, model = await self.find(name)
        tried: list[ServedModel] = []
        while True:
            try:
                await work(connector, model)
                return
            except ServerUnavailable as error:
                if has_begun():
                    raise
                if isinstance(error, Replaced):
                    await connector.await_successor(model)
                elif not await connector.has_left(model):  # a request that crashes one is not passed on to the next
                    raise
                tried.append(model)
                connector, model = await self.find(name)
                if any(model is earlier for earlier in tried):
                    raise

    async def models(self) -> dict[str, ServedModel]:
        """The models of the deployments that answer, by their own and their adapters' names."""
        await asyncio.gather(*(connector.look_again() for connector in self.connectors))
        asked = (each.model() if len(self.connectors) == 1 else self._soon(each.model()) for each in self.connectors)
        by_name: dict[str, ServedModel] = {}
        for model in filter(None, await asyncio.gather(*asked)):
            for name in model.names:
                by_name.setdefault(name, model)
        return by_name

    async def takes_requests(self) -> bool:
        """Whether any deployment takes requests."""
        asked = [asyncio.ensure_future(connector.takes_requests()) for connector in self.connectors]
        for answer in asyncio.as_completed(asked):
            if await answer:
                return True
        return False

    async def stats(self) -> list[Body | None]:
        if len(self.connectors) == 1:
            return [await self.connectors[0].stats()]
        return await asyncio.gather(*(self._soon(connector.stats()) for connector in self.connectors))

    async def _best(self, name: str | None) -> Connector | None:
        """The first deployment of this name that is up, or else the one that is likeliest to be back."""
        for connector in self.connectors:
            connector.refresh()
        named = self._named(name)
        candidates = [each for each in self.connectors if (each in named or not each.last_model) and not each.is_down]
        await asyncio.gather(*(connector.survey() for connector in candidates))
        if all(connector.is_down for connector in self._named(name)):  # any other may have come up under the name
            await asyncio.wait([each.refresh(age=0) for each in self.connectors], timeout=_OTHERS_SECONDS)
        return min(self._named(name), key=lambda each: (each.is_down, each.is_silent), default=None)

    def _named(self, name: str | None) -> list[Connector]:
        """The deployments that last served this name, or failing those, that replaced one which did."""
        known = [(each, each.last_model) for each in self.connectors if each.last_model]
        own = [each for each, model in known if name in model.names]
        return own or [each for each, model in known if name in model.aliases]

    def _check_twins(self, name: str, model: ServedModel) -> None:
        """Refuse a name that stands for two sets of weights.

        A deployment that has stopped still counts if the name has answered from its weights, or its users would get
        another model's answers without a word.
        """
        weights = {each: each.last_model.weights(name) for each in self._named(name) if each.last_model}
        rivals = [each for each in weights if not each.is_down or weights[each] == self._answered.get(name)]
        if any(weights[rival] != model.weights(name) for rival in rivals):
            raise ApiError(
                503,
                f"the deployments {' and '.join(rival.label for rival in rivals)} have different weights under the "
                f"one name {quote(name)}; serve each with a --served-model-name of its own, or start the gateway "
                "with only one of them",
                "model",
                "model_name_conflict",
            )
        self._answered[name] = model.weights(name)

    @staticmethod
    async def _soon(question: Awaitable[T]) -> T | None:
        with contextlib.suppress(TprankError, TimeoutError):
            return await asyncio.wait_for(question, _OTHERS_SECONDS)
        return None
