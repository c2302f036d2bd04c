"""Takes the KV cache's page faults while the rank is idle, so that its steps don't have to.

The prefix cache keeps finished requests' blocks, so new ones get fresh memory until the cache is full. A virtual
machine can take 3 ms to back a huge page, which costs a prompt a tenth of its speed.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import ClassVar

from tprank.kernels.interface import Stored
from tprank.weights.memory import HUGE_PAGE, commit

MOST_AHEAD = 256 << 20
IDLE_SECONDS = 0.02
"""More than lies between two steps of a busy rank."""


class Prefaulter:
    """Keeps as much of `memory` committed beyond the part in use as there is in it, up to MOST_AHEAD bytes."""

    _idle_since: ClassVar[float | None] = None  # None during any step of the process: the target's, or a draft model's

    def __init__(self, memory: Stored) -> None:
        self._memory = memory
        self._committed = self._wanted = 0  # bytes from its start
        self._thread: threading.Thread | None = None

    @contextmanager
    def step(self, used: int) -> Iterator[None]:
        """Around a step that touches up to the first `used` bytes."""
        Prefaulter._idle_since = None
        self._committed = max(self._committed, used + -used % HUGE_PAGE)
        self._wanted = max(self._wanted, min(2 * used, used + MOST_AHEAD, len(self._memory)))
        try:
            yield
        finally:
            Prefaulter._idle_since = time.monotonic()
        if self._committed < self._wanted and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._commit_when_idle, name="tprank-prefault", daemon=True)
            with suppress(RuntimeError):  # at a limit on threads or address space, the steps take the faults
                self._thread.start()

    def _commit_when_idle(self) -> None:
        while (start := self._committed) < self._wanted:
            since = self._idle_since
            if since is None or time.monotonic() - since < IDLE_SECONDS:
                time.sleep(IDLE_SECONDS)
            elif commit(self._memory[start : start + HUGE_PAGE]):
                self._committed = max(self._committed, start + HUGE_PAGE)
            else:
                self._committed = len(self._memory)  # the steps take the faults
