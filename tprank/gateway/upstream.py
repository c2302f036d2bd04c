"""The deployment behind the gateway."""

import asyncio
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tprank.client import discovery
from tprank.client.asynchronous import AsyncClient
from tprank.errors import TprankError
from tprank.gateway.errors import Refusal
from tprank.protocol.endpoint import READY
from tprank.protocol.requests import quote

_FRESH_SECONDS = 5.0  # a gateway may outlive its deployment, and meet another under the same name
_PROBE_SECONDS = 10.0


class Upstream:
    def __init__(self, target: Path | str, name: str | None) -> None:
        self.client, self._probe = AsyncClient(target), AsyncClient(target, _PROBE_SECONDS)
        self._location, self._name = discovery.locate(target), name
        self._info: dict[str, Any] = {}
        self._asked, self._asking = -_FRESH_SECONDS, asyncio.Lock()
        self._pieces: dict[int, bytes | str] = {}

    async def info(self, model: str | None = None) -> dict[str, Any]:
        """The deployment's, with `model` as its name over HTTP. Refuses a request for another."""
        async with self._asking:
            if not self._info or time.monotonic() - self._asked > _FRESH_SECONDS:
                info = await self.client.info()
                if info["fingerprint"] != self._info.get("fingerprint"):
                    self._pieces = {}
                self._info, self._asked = info | {"model": self._name or info["model"]}, time.monotonic()
        if model not in (None, self._info["model"]):
            message = f"there is no model {quote(model)} here; this server has {self._info['model']!r}"
            raise Refusal(404, message, "model", "model_not_found")
        return self._info

    async def pieces(self, ids: Iterable[int]) -> dict[int, bytes | str]:
        """`Client.pieces` by id, of at least these."""
        known = self._pieces
        if missing := list(set(ids).difference(known)):
            known.update(zip(missing, await self.client.pieces(missing), strict=True))
        return known

    async def reading(self) -> tuple[dict[str, Any] | None, int]:
        """The stats if a replica answers, and the number of restarts. It waits for none that is starting."""
        assert self._location is not None
        restarts = 0
        try:
            endpoint = discovery.read(self._location)
            replicas, restarts = endpoint.replicas, endpoint.restarts
            return await self._probe.stats() if any(replica.state == READY for replica in replicas) else None, restarts
        except TprankError:
            return None, restarts

    async def close(self) -> None:
        await asyncio.gather(self.client.close(), self._probe.close())
