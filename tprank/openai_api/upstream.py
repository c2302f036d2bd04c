"""A deployment as the routes' handlers see it."""

import asyncio
from collections.abc import Iterable
from dataclasses import dataclass, field

from tprank.client.asynchronous import AsyncClient
from tprank.protocol.wire import Body


@dataclass
class ServedModel:
    """What has been learned of the model that is being served."""

    info: Body
    pieces: dict[int, bytes | str] = field(default_factory=dict)
    framing: tuple[list[int], list[int]] | None = None

    @property
    def weights(self) -> tuple[str, str]:
        """What tells this model from another of its name: the checkpoint's fingerprint, and the weights' format."""
        return self.info["fingerprint"], self.info["weights"]

    @property
    def longest(self) -> int:
        """The most tokens that a request can have. An encoder has no cache."""
        return int(min(self.info["max_context"], self.info["kv_cache_tokens"] or self.info["max_context"]))


@dataclass(frozen=True)
class Upstream:
    """The deployment as one request uses it, on any event loop."""

    client: AsyncClient
    model: ServedModel

    async def pieces(self, ids: Iterable[int]) -> dict[int, bytes | str]:
        """The pieces of at least these tokens, by id."""
        known = self.model.pieces
        if missing := list(set(ids).difference(known)):
            apart = self.client.for_caller("pieces")  # a stream would wait behind its own list's other prompts
            known.update(zip(missing, await apart.pieces(missing), strict=True))
        return known

    async def framing(self) -> tuple[list[int], list[int]]:
        """The special tokens that the model's tokenizer puts before a text, and after it."""
        if self.model.framing is None:
            bare, filled = await asyncio.gather(self.client.tokenize(""), self.client.tokenize("a"))
            before = next((index for index, token in enumerate(bare) if token != filled[index]), len(bare))
            self.model.framing = bare[:before], bare[before:]
        return self.model.framing
