"""The links between pipeline stages. Each stage's first rank sends to the next one's, and the last to rank 0."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from mpi4py import MPI

from tprank.batch import Ints
from tprank.parallel.group import Group

PULSE_SECONDS = 1.0

_MOST_MICROSECONDS = 2**31 - 1


@dataclass
class _Arrival:
    request: MPI.Request
    words: Ints
    completed: float | None = None  # when


class Ring:
    """Messages that rank 0 sends, and that each stage passes on, in order, until they are back.

    Sending never blocks, and transfers go on while a stage is `working`. A working stage also sends a pulse round the
    ring every second, so that the watchdogs of those that wait for it can tell slow from stuck.

    A message's first word is the microseconds that stages have held a message, or for a pulse minus the stages
    that it has yet to reach.
    """

    def __init__(self, leaders: Group) -> None:
        self.transit_seconds = 0.0  # on rank 0: what the last message to come back spent between stages
        self._group = leaders
        self._next, self._previous = (leaders.rank + 1) % leaders.size, (leaders.rank - 1) % leaders.size
        self._sending: deque[MPI.Request] = deque()
        self._arriving: deque[_Arrival] = deque()
        self._sent_at: deque[float] = deque()
        self._held_since = self._pulsed = 0.0
        self._status = MPI.Status()

    def send(self, message: Ints) -> None:
        now = time.perf_counter()
        if self._group.rank == 0:
            self._sent_at.append(now)
        held = min(_MOST_MICROSECONDS, int(1e6 * (now - self._held_since))) if self._group.rank else 0
        self._send(np.concatenate([[held], message], dtype=np.int32))

    def receive(self, on_pulse: Callable[[], None], *, idle: bool = False, block: bool = True) -> Ints | None:
        """The next message; None if none has come and it isn't to `block`."""
        while block or self._has_arrival():
            self._group.wait_until(self._has_arrival, idle=idle)
            arrival = self._arriving.popleft()
            assert arrival.completed is not None
            words = self._group.open(arrival.words, "next", self._previous)
            if (first := int(words[0])) >= 0:
                self._held_since = arrival.completed - first / 1e6
                if self._group.rank == 0:
                    self.transit_seconds = max(0.0, self._held_since - self._sent_at.popleft())
                return words[1:]
            if not self._arriving:  # else it is old news
                self._pulse(-first - 1)
                on_pulse()
        return None

    @contextmanager
    def working(self) -> Iterator[None]:
        self._group.activity.on_beat = self._on_beat
        try:
            yield
        finally:
            self._group.activity.on_beat = None

    def close(self) -> None:
        """After the last message that this rank sends: wait until it has left."""
        self._next = MPI.PROC_NULL
        while self._sending:
            self._group.wait(self._sending.popleft())

    def _on_beat(self) -> None:
        self._has_arrival()
        if (now := time.perf_counter()) - self._pulsed > PULSE_SECONDS:
            self._pulsed = now
            self._pulse(self._group.size - 1)

    def _pulse(self, stages: int) -> None:
        if stages:
            self._send(np.array([-stages], np.int32))

    def _send(self, words: Ints) -> None:
        self._sending.append(self._group.world.Isend(self._group.seal(words, "next"), self._next))
        self._group.count_sent(words.nbytes, [(self._group.rank + 1) % self._group.size])

    def _has_arrival(self) -> bool:
        """Whether the oldest message has come whole. MPI moves data only within its calls, so this also does that."""
        while self._sending and self._sending[0].Test():
            self._sending.popleft()
        while found := self._group.world.Improbe(self._previous, status=self._status):
            words = np.empty(self._status.Get_count(MPI.INT32_T), np.int32)
            self._arriving.append(_Arrival(found.Irecv(words), words))
        for arrival in self._arriving:
            if arrival.completed is None and arrival.request.Test():
                arrival.completed = time.perf_counter()
        return bool(self._arriving) and self._arriving[0].completed is not None
