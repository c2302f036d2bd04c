"""A request's life in the client, and what ties the requests of one answer together."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tprank.client.callers import Caller
from tprank.client.encoding import Request
from tprank.errors import ServerUnavailable, TprankError
from tprank.protocol import wire

Outcome = wire.Body | TprankError


class Replaced(ServerUnavailable):
    """Another deployment has taken over from the only one that a request could reach, before any of its answer came."""


@dataclass(eq=False)
class Cohort:
    """The calls of one answer, such as a list's, which must not mix two models.

    When their deployment is replaced, they all move to its successor, unless some of the answer has been given. Then
    they all stay. A pinned cohort fails where another would move.
    """

    deployment: object = None  # the last that one of them was sent to
    is_pinned: bool = False
    has_begun: bool = False
    open: "dict[Call, None]" = field(default_factory=dict)

    # What the model has done for them so far, whether or not they finish.
    ran_model: bool = False
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0


@dataclass(eq=False)
class Call:
    """One request's life in the client, which may take several connections.

    Its callbacks run on the connection's thread, and must not block.
    """

    request: Request
    on_done: Callable[[Outcome], None]
    on_progress: Callable[[list[wire.Body]], None] | None = None
    replica: int | None = None  # only this one may answer
    is_shutdown: bool = False
    caller: Caller = field(default_factory=Caller)  # of those that share the connection
    is_optional: bool = False  # not worth waiting for a silent replica
    cohort: Cohort = field(default_factory=Cohort)

    request_id: bytes = b""
    deadline: float = math.inf
    waiting_since: float = 0.0
    hello_ahead: float = math.nan  # when the hello was sent that its replica has to read first
    deployment: object = None  # the one that has seen it
    crashes: int = 0  # since its last new token
    _first_cache_tokens: object = None
    _is_counted: bool = False  # whether its cohort has its prompt's tokens
    _chunks: list[wire.Body] = field(default_factory=list)

    def begin(self) -> None:
        self.waiting_since = time.monotonic()
        self.deadline = self.waiting_since + (self.request.timeout or math.inf)
        self.deployment = self.cohort.deployment if self.cohort.is_pinned else None

    def start_over(self) -> None:
        """Forget what a deployment has answered, none of which was passed on."""
        self.deployment, self.crashes, self._first_cache_tokens, self._chunks = None, 0, None, []

    def data(self, cache_tokens: object) -> bytes:
        """The body for a replica with a KV cache of this size, with what it needs to carry on where another stopped."""
        self._first_cache_tokens = self._first_cache_tokens or cache_tokens
        if not self._chunks and cache_tokens == self._first_cache_tokens:
            return self.request.data
        body = wire.unpack_reply(self.request.data)
        if cache_tokens != self._first_cache_tokens and body["op"] in ("generate", "score", "choose"):
            body["first_cache_tokens"] = self._first_cache_tokens
        if self._chunks:
            body["resume"] = [[] for _ in range(1 + max(chunk["index"] for chunk in self._chunks))]
            for chunk in self._chunks:
                body["resume"][chunk["index"]] += chunk["token_ids"]
        return wire.pack(body)

    def progress(self, reply: wire.Body) -> None:
        self._count(reply)
        if not reply["chunks"]:  # it only counts the prompt
            return
        self._chunks += reply["chunks"]
        self.crashes = 0
        if self.on_progress:
            self.cohort.has_begun = True
            self.on_progress(reply["chunks"])

    def finish(self, outcome: Outcome) -> None:
        if isinstance(outcome, dict):
            self._count(outcome)
            self.cohort.has_begun = True
            if self._chunks and not self.on_progress:
                outcome["chunks"] = self._chunks + outcome["chunks"]
        self.on_done(outcome)

    def _count(self, reply: wire.Body) -> None:
        if not self.request.runs_model:
            return
        cohort = self.cohort
        cohort.completion_tokens += sum(len(chunk["token_ids"]) for chunk in reply.get("chunks", ()))
        cohort.completion_tokens += reply["completion_tokens"] if "segments" in reply else 0
        if not self._is_counted and reply.keys() & {"prompt_tokens", "token_ids"}:
            self._is_counted = True
            cohort.prompt_tokens += reply.get("prompt_tokens") or len(reply.get("token_ids", ()))  # those are scored
            cohort.cached_tokens += reply.get("cached_tokens", 0)
