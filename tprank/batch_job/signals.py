"""Requests to stop: SIGTERM, SIGUSR1 (Slurm's warning of the time limit) and Ctrl-C."""

import contextlib
import math
import signal
import time
from collections.abc import Iterator

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
DRAIN_SECONDS = 5.0


class Interrupted(BaseException):
    """A signal came while no row was open."""


class Stop:
    """Until `defer` is called, the first signal raises Interrupted. After it, a signal only sets a deadline."""

    def __init__(self) -> None:
        self._deadline = math.inf
        self._deferred = False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """The handlers stay after the block, so that a late signal can't change the exit status."""
        for number in SIGNALS:
            signal.signal(number, self._on_signal)
        try:
            yield
        finally:
            self.defer()

    def defer(self) -> None:
        self._deferred = True

    @property
    def asked(self) -> bool:
        return self._deadline < math.inf

    @property
    def overdue(self) -> bool:
        return time.monotonic() >= self._deadline

    def _on_signal(self, _number: int, _frame: object) -> None:
        is_first = not self.asked
        self._deadline = time.monotonic() + DRAIN_SECONDS * is_first
        if is_first and not self._deferred:
            raise Interrupted
