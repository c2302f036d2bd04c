"""Slow preparation, off the thread that every rank waits for."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from tprank.frontend.ledger import Ticket

T = TypeVar("T")


class Preparer(Generic[T]):
    """One thread, which clients get by turns. Only the service's thread calls these methods."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "tprank-intake")
        self._queues: dict[bytes, deque[tuple[Ticket, Callable[[], T]]]] = {}
        self._current: tuple[Ticket, Future[T]] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._current or self._queues)

    def add(self, ticket: Ticket, work: Callable[[], T]) -> None:
        self._queues.setdefault(ticket.client, deque()).append((ticket, work))

    def discard(self, ticket: Ticket) -> None:
        if queue := deque(entry for entry in self._queues.get(ticket.client, ()) if entry[0] is not ticket):
            self._queues[ticket.client] = queue
        else:
            self._queues.pop(ticket.client, None)

    def collect(self, pause: bool = False) -> Iterator[tuple[Ticket, Future[T]]]:
        """What has been prepared, if anything, even for a request that has been closed since. Starts the next."""
        if self._current and self._current[1].done():
            done, self._current = self._current, None
            if done[0].client in self._queues:  # to the back of the round
                self._queues[done[0].client] = self._queues.pop(done[0].client)
            yield done
        if self._current is None and self._queues and not pause:
            client, queue = next(iter(self._queues.items()))
            ticket, work = queue.popleft()
            if not queue:
                del self._queues[client]
            self._current = ticket, self._thread.submit(work)

    def close(self) -> None:
        self._thread.shutdown(wait=False)
