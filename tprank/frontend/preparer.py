"""A thread that prepares slow requests while the steps go on."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Generic, TypeVar

from tprank.frontend.request_table import RequestState

T = TypeVar("T")


class Preparer(Generic[T]):
    """One thread, which clients get by turns. Only the service's thread calls the public methods.

    That thread comes by once a step. In between, up to `ahead` requests are prepared, whose memory nobody has counted.
    """

    def __init__(self, ahead: int) -> None:
        self._ahead = ahead
        self._thread = ThreadPoolExecutor(1, "tprank-prepare")
        self._lock = threading.Lock()  # of the queues
        self._queues: dict[bytes, deque[tuple[RequestState, Callable[[], T]]]] = {}
        self._turns: deque[Future[tuple[RequestState, Future[T]] | None]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._turns or self._queues)

    def add(self, state: RequestState, work: Callable[[], T]) -> None:
        with self._lock:
            self._queues.setdefault(state.client, deque()).append((state, work))

    def discard(self, state: RequestState) -> None:
        with self._lock:
            if queue := deque(entry for entry in self._queues.get(state.client, ()) if entry[0] is not state):
                self._queues[state.client] = queue
            else:
                self._queues.pop(state.client, None)

    def collect(self, pause: bool = False) -> Iterator[tuple[RequestState, Future[T]]]:
        """What has been prepared, even for requests that have been closed since. Starts the next, unless it pauses."""
        while self._turns and self._turns[0].done():
            if prepared := self._turns.popleft().result():
                yield prepared
        if self._queues and not pause:
            with self._lock:
                waiting = sum(map(len, self._queues.values()))
            for _ in range(min(waiting, self._ahead - len(self._turns))):
                self._turns.append(self._thread.submit(self._take_turn))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _take_turn(self) -> tuple[RequestState, Future[T]] | None:
        """Prepare the first request of the client whose turn it is by now."""
        with self._lock:
            if not self._queues:
                return None
            client, queue = next(iter(self._queues.items()))
            state, work = queue.popleft()
            if not queue:
                del self._queues[client]
        outcome: Future[T] = Future()
        try:
            outcome.set_result(work())
        except BaseException as error:  # a panic in a Rust library is no Exception
            outcome.set_exception(error)
        with self._lock:
            if client in self._queues:  # to the back of the round
                self._queues[client] = self._queues.pop(client)
        return state, outcome
