"""How many rows may be open at once: enough to fill every replica, unless the server objects or keeps dying."""

import math
from collections.abc import Collection

from tprank.client.jobs import LIST_WINDOW

OPEN_BYTES = 64 * 2**20

_COMPANY = (math.inf, 16, 1, 1)
"""How many rows may be open beside and including one that has seen so many losses of the server. Nobody knows which of
the open rows caused a loss, if any did, so they go on in ever smaller groups. One that outlasts this is the cause."""

_PAUSES = (0.02, 2.0)


class Pacing:
    def __init__(self, losses: dict[int, int]) -> None:
        self.losses = losses
        self.paused_until = 0.0
        self._narrowed = math.inf
        self._pause = _PAUSES[0]

    def admits(self, number: int, open_rows: Collection[int], replicas: int) -> bool:
        """Whether this row may join those that are open."""
        most = max((count for row, count in self.losses.items() if row == number or row in open_rows), default=0)
        company = _COMPANY[min(most, len(_COMPANY) - 1)]
        return len(open_rows) + 1 <= min(self._narrowed, company, LIST_WINDOW * max(1, replicas))

    def answered(self, number: int) -> None:
        """A window's worth of answers widens the window by one."""
        self.losses.pop(number, None)
        self._narrowed += 1 / self._narrowed
        self._pause = _PAUSES[0]

    def overloaded(self, still_open: int, now: float) -> None:
        self._narrowed = max(1, still_open)
        if not still_open:  # other clients fill the server, so no answer of ours will say when there is room
            self.paused_until = now + self._pause
            self._pause = min(2 * self._pause, _PAUSES[1])

    def lost(self, number: int) -> bool:
        """Count a loss of the server against a row. True once that row has to be the cause."""
        self.losses[number] = self.losses.get(number, 0) + 1
        return self.losses[number] >= len(_COMPANY)
