"""Requests to stop: SIGTERM, SIGUSR1 (Slurm's warning of the time limit) and Ctrl-C."""

import math
import signal
import time

DRAIN_SECONDS = 5.0


class Interrupted(BaseException):
    """A signal came while no row was open."""


class Stop:
    """Until `defer` is called, the first signal raises Interrupted. After it, a signal only sets a deadline."""

    def __init__(self) -> None:
        self._deadline = math.inf
        self._deferred = False

    def listen(self) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
            signal.signal(number, self._on_signal)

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
