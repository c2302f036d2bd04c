"""The open requests: their state, and the bounds on them."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tprank.engine import memory
from tprank.engine.sequence import Task
from tprank.errors import InvalidRequest, Overloaded
from tprank.frontend.replies import Reply
from tprank.protocol import limits
from tprank.protocol.fields import Message
from tprank.protocol.requests import Generate
from tprank.protocol.wire import Body, caller_of, split_scope

_SHARE_OF_BUSY_CLIENTS = 7 / 8


@dataclass(eq=False)
class RequestState:
    """A request from its arrival to its last reply."""

    peer: bytes
    request_id: bytes
    size: int  # in bytes: its body, and once it is prepared what its task will take
    arrived: float
    reported: float = -math.inf  # its first token goes out at once, which clears it of causing the last crash
    is_announced: bool = False  # whether its client knows its prompt's tokens
    deadline: float = math.inf
    stream: bool = False
    reply: Reply | None = None
    chunks: list[Body] = field(default_factory=list)  # of a stream, waiting for its next reply
    prompt_tokens: int = 0  # these and the following are what `RequestStats` has counted so far
    generated: int = 0
    length: int = 0
    first_token_at: float | None = None
    last_token_at: float = 0.0

    @property
    def client(self) -> bytes:
        """Whose turns it takes: its connection's, or those of one of the callers that share the connection."""
        return self.peer + caller_of(self.request_id)

    @property
    def name(self) -> str:
        """The request's name in the log: the connection, then the id that its client chose, which may be any bytes."""
        _, public = split_scope(self.request_id)
        own = public.decode() if public.replace(b":", b"").isalnum() else public.hex()
        return f"{self.peer[-4:].hex()}-{own}"

    def cache_scope(self, salt: str | None) -> bytes:
        """With whom it shares what is cached: by its salt, else by the scope in its id, else with its own client."""
        if salt is not None:
            return b"salt " + salt.encode()
        scope, _ = split_scope(self.request_id)
        if scope:
            return b"scope " + scope
        return b"client %b %b" % (self.peer.hex().encode(), caller_of(self.request_id))


def memory_of(request: Message, task: Task) -> int:
    """The bytes that a prepared request is estimated to take, apart from its body and its images."""
    if not (isinstance(request, Generate) and request.has_grammar):
        return task.memory_bytes
    # Tools that are longer than any schema may be are mostly descriptions, which no grammar holds.
    characters = min(len(str((request.json_schema, request.regex, request.tools))), limits.SCHEMA_CHARS)
    return task.memory_bytes + memory.of_grammar(characters, max(request.n, request.num_beams or 1))


class RequestTable:
    def __init__(self, max_requests: int) -> None:
        self.by_peer: dict[bytes, dict[bytes, RequestState]] = {}
        self.by_task: dict[Task, RequestState] = {}
        self._max_requests = max_requests
        self._count = self._bytes = 0
        self._by_client: Counter[bytes] = Counter()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[RequestState]:
        return iter([state for states in self.by_peer.values() for state in states.values()])

    def __contains__(self, state: RequestState) -> bool:
        return self.of(state.peer).get(state.request_id) is state

    def of(self, peer: bytes) -> dict[bytes, RequestState]:
        return self.by_peer.get(peer, {})

    def open(self, state: RequestState) -> None:
        """Enter a request, or raise Overloaded. The last eighth of each limit is kept for clients with nothing open."""
        own = len(self.of(state.peer))
        if own >= limits.OPEN_REQUESTS_A_CLIENT:
            raise Overloaded(f"this client has {own:,} requests open, which is the limit")
        share = _SHARE_OF_BUSY_CLIENTS if self._by_client[state.client] else 1
        if self._count >= self._max_requests * share:
            raise Overloaded(f"{self._count:,} requests are open (--max-requests is {self._max_requests:,}); try later")
        self._check_room(state.size, share)
        self.by_peer.setdefault(state.peer, {})[state.request_id] = state
        self._by_client[state.client] += 1
        self._count += 1
        self._bytes += state.size

    def charge(self, state: RequestState, size: int) -> None:
        """Add to an open request's size. Raises Overloaded, or InvalidRequest if there can never be room for it."""
        if state.size + size > limits.OPEN_REQUEST_BYTES:
            raise InvalidRequest(
                f"the request would take about {(state.size + size) / 2**20:,.0f} MiB of the server's memory, and the "
                f"limit is {limits.OPEN_REQUEST_BYTES / 2**20:,.0f} MiB; ask for fewer choices, beams, labels or "
                "logprobs at a time, or lower max_tokens, or shorten the input"
            )
        self._check_room(size, _SHARE_OF_BUSY_CLIENTS if self._by_client[state.client] > 1 else 1)
        state.size += size
        self._bytes += size

    def _check_room(self, size: int, share: float) -> None:
        if self._bytes + size > limits.OPEN_REQUEST_BYTES * share:
            raise Overloaded(f"the open requests take {self._bytes:,} bytes of memory already; try later")

    def close(self, state: RequestState) -> None:
        if state not in self:
            return
        states = self.of(state.peer)
        del states[state.request_id]
        if not states:
            del self.by_peer[state.peer]
        if state.reply:
            del self.by_task[state.reply.task]
        self._by_client[state.client] -= 1
        if not self._by_client[state.client]:
            del self._by_client[state.client]
        self._count -= 1
        self._bytes -= state.size
