"""Rows to the server and their outcomes back, through a sliding window."""

import contextlib
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from functools import partial
from typing import Any

from tprank.batch_job.pacing import OPEN_BYTES, Pacing
from tprank.batch_job.rows import Row
from tprank.batch_job.server import Server
from tprank.batch_job.signals import Stop
from tprank.client import jobs
from tprank.client.encoding import Request
from tprank.client.results import Completion
from tprank.errors import InvalidRequest, Overloaded, ServerUnavailable, TprankError, Unauthorized

Outcome = Completion | TprankError

_POLL_SECONDS = 0.05


class ServerLost(Exception):
    """The rows that were open are unanswered, not failed."""


@dataclass(frozen=True)
class _Work:
    row: Row
    request: Request


class Feeder:
    """`deliver` gets each row once, on the calling thread. `on_loss` is called when `pacing.losses` has grown."""

    def __init__(
        self,
        server: Server,
        pacing: Pacing,
        stop: Stop,
        encode: Callable[[Row], Request],
        deliver: Callable[[Row, Outcome], None],
        on_loss: Callable[[], None],
    ) -> None:
        self._server, self._pacing, self._stop = server, pacing, stop
        self._encode, self._deliver, self._on_loss = encode, deliver, on_loss
        self._ready: deque[_Work] = deque()
        self._open: dict[int, tuple[_Work, jobs.Job]] = {}
        self._open_bytes = 0
        # Not a SimpleQueue: its `get` can block for ever when a signal's handler returns after the timeout.
        self._settled: queue.Queue[int] = queue.Queue()
        self._orphans: list[tuple[_Work, TprankError]] = []

    def run(self, rows: Iterator[Row], tick: Callable[[], None]) -> None:
        """Return when every row is delivered, or after a request to stop. Raises ServerLost."""
        try:
            while not self._stop.overdue:
                if self._orphans and not self._open:
                    self._recover()
                exhausted = self._fill(rows, tick)
                if not self._open and (exhausted or self._stop.asked):
                    return
                with contextlib.suppress(queue.Empty):
                    self._settle(self._settled.get(timeout=_POLL_SECONDS))
                tick()
        finally:
            for _, job in self._open.values():
                job.future.cancel()

    def _fill(self, rows: Iterator[Row], tick: Callable[[], None]) -> bool:
        """Open as many rows as may be. True if none is left."""
        while not (self._stop.asked or self._orphans) and time.monotonic() >= self._pacing.paused_until:
            if not self._ready:
                if (row := next(rows, None)) is None:
                    return True
                try:
                    self._ready.append(_Work(row, self._encode(row)))
                except InvalidRequest as fault:
                    self._deliver(row, fault)
                    tick()
                    continue
            number = self._ready[0].row.number
            if self._open_bytes > OPEN_BYTES or not self._pacing.admits(number, self._open, self._server.replicas):
                break
            work = self._ready.popleft()
            job = self._server.send(work.request, Completion.from_reply)
            self._open[number] = work, job
            self._open_bytes += len(work.request.data)
            job.future.add_done_callback(partial(self._on_done, number))
        return False

    def _on_done(self, number: int, _future: Future[Any]) -> None:
        self._settled.put(number)

    def _settle(self, number: int) -> None:
        work, job = self._open.pop(number)
        self._open_bytes -= len(work.request.data)
        try:
            outcome: Outcome = job.future.result()
        except Unauthorized:
            raise
        except Overloaded:
            self._ready.appendleft(work)
            self._pacing.overloaded(len(self._open), time.monotonic())
            return
        except TprankError as error:
            if isinstance(error, ServerUnavailable) or not job.connection.usable:
                self._orphans.append((work, error))
                return
            outcome = error
        self._pacing.answered(number)
        self._deliver(work.row, outcome)

    def _recover(self) -> None:
        """Go on with the rows that lost their server, if it is back. A server that was told to stop blames no row."""
        probe = self._server.ask("stats")
        while not (probe.done() or self._stop.asked):
            wait([probe], _POLL_SECONDS)
        if self._stop.asked:
            probe.cancel()
            return
        orphans, self._orphans = self._orphans, []
        cause, is_gone = orphans[0][1], probe.exception() is not None
        if not is_gone and probe.result()["draining"]:
            raise ServerLost(cause)
        for work, error in sorted(orphans, key=lambda orphan: -orphan[0].row.number):
            if self._pacing.lost(work.row.number):
                self._pacing.answered(work.row.number)
                self._deliver(work.row, ServerUnavailable(f"this row keeps crashing the server, even alone: {error}"))
            else:
                self._ready.appendleft(work)
        self._on_loss()
        if is_gone:
            raise ServerLost(cause)
