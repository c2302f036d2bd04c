"""The open requests, and the bounds on them."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from tprank.engine.sequence import Task
from tprank.errors import Overloaded
from tprank.frontend.replies import Work
from tprank.protocol import limits
from tprank.protocol.wire import Body, caller_of


@dataclass(eq=False)
class Ticket:
    """A request from its arrival to its last reply."""

    peer: bytes
    request_id: bytes
    size: int
    arrived: float
    reported: float = -math.inf  # its first token goes out at once, which clears it of causing the last crash
    deadline: float = math.inf
    stream: bool = False
    task: Work | None = None
    chunks: list[Body] = field(default_factory=list)  # of a stream, waiting for its next reply
    prompt_tokens: int = 0  # the rest is the tally's
    length: int = 0  # of its longest choice
    first_token_at: float | None = None
    last_token_at: float = 0.0

    @property
    def client(self) -> bytes:
        """Whose turns it takes: its connection's, or those of one of the callers that share the connection."""
        return self.peer + caller_of(self.request_id)

    @property
    def name(self) -> str:
        """For the log: the connection, then the id that its client chose, which may be any bytes."""
        own = self.request_id.decode() if self.request_id.replace(b":", b"").isalnum() else self.request_id.hex()
        return f"{self.peer[-4:].hex()}-{own}"


class Ledger:
    def __init__(self, max_requests: int) -> None:
        self.by_peer: dict[bytes, dict[bytes, Ticket]] = {}
        self.by_task: dict[Task, Ticket] = {}
        self._max_requests = max_requests
        self._count = self._bytes = 0
        self._by_client: Counter[bytes] = Counter()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Ticket]:
        return iter([ticket for tickets in self.by_peer.values() for ticket in tickets.values()])

    def __contains__(self, ticket: Ticket) -> bool:
        return self.of(ticket.peer).get(ticket.request_id) is ticket

    def of(self, peer: bytes) -> dict[bytes, Ticket]:
        return self.by_peer.get(peer, {})

    def open(self, ticket: Ticket) -> None:
        """Enter a request, or raise Overloaded. The last eighth of the room is kept for clients with nothing open."""
        own = len(self.of(ticket.peer))
        if own >= limits.OPEN_REQUESTS_A_CLIENT:
            raise Overloaded(f"this client has {own:,} requests open, which is the limit")
        share = 7 / 8 if self._by_client[ticket.client] else 1
        if self._count >= self._max_requests * share:
            raise Overloaded(f"{self._count:,} requests are open (--max-requests is {self._max_requests:,}); try later")
        if self._bytes + ticket.size > limits.OPEN_REQUEST_BYTES * share:
            raise Overloaded(f"the open requests hold {self._bytes:,} bytes already; try later")
        self.by_peer.setdefault(ticket.peer, {})[ticket.request_id] = ticket
        self._by_client[ticket.client] += 1
        self._count += 1
        self._bytes += ticket.size

    def close(self, ticket: Ticket) -> None:
        if ticket not in self:
            return
        tickets = self.of(ticket.peer)
        del tickets[ticket.request_id]
        if not tickets:
            del self.by_peer[ticket.peer]
        if ticket.task:
            del self.by_task[ticket.task]
        self._by_client[ticket.client] -= 1
        if not self._by_client[ticket.client]:
            del self._by_client[ticket.client]
        self._count -= 1
        self._bytes -= ticket.size
