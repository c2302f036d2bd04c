"""One request's life in the client, which may span several connections."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tprank.client.encoding import Request
from tprank.errors import TprankError
from tprank.protocol import wire

Outcome = wire.Body | TprankError


@dataclass(eq=False)
class Call:
    """Its callbacks run on the connection's thread, and must not block."""

    request: Request
    on_done: Callable[[Outcome], None]
    on_progress: Callable[[list[wire.Body]], None] | None = None
    replica: int | None = None  # only this one may answer
    is_shutdown: bool = False
    caller: bytes = b""  # of those that share the connection
    is_optional: bool = False  # not worth waiting for a silent replica

    request_id: bytes = b""
    deadline: float = math.inf
    waiting_since: float = 0.0
    hello_ahead: float = math.nan  # when the hello was sent that its replica has to read first
    deployment: object = None  # the one that has seen it
    crashes: int = 0  # since its last new token
    _chunks: list[wire.Body] = field(default_factory=list)

    def begin(self) -> None:
        self.waiting_since = time.monotonic()
        self.deadline = self.waiting_since + (self.request.timeout or math.inf)

    def data(self) -> bytes:
        """The body to send, with the tokens received so far if there are any."""
        if not self._chunks:
            return self.request.data
        resume: list[list[int]] = [[] for _ in range(1 + max(chunk["index"] for chunk in self._chunks))]
        for chunk in self._chunks:
            resume[chunk["index"]] += chunk["token_ids"]
        return wire.pack(wire.unpack_reply(self.request.data) | {"resume": resume})

    def progress(self, chunks: list[wire.Body]) -> None:
        self._chunks += chunks
        self.crashes = 0
        if self.on_progress:
            self.on_progress(chunks)

    def finish(self, outcome: Outcome) -> None:
        if isinstance(outcome, dict) and self._chunks and not self.on_progress:
            outcome["chunks"] = self._chunks + outcome["chunks"]
        self.on_done(outcome)
