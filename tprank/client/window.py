"""The window that paces a long list of requests."""

import math

from tprank.client.jobs import LIST_WINDOW


class Window:
    """How many requests may be open: enough to fill every replica, or fewer after an Overloaded answer."""

    def __init__(self) -> None:
        self._narrowed = math.inf

    def size(self, replicas: int) -> float:
        return min(self._narrowed, LIST_WINDOW * max(1, replicas))

    def widen(self) -> None:
        """Count an answer. A window's worth of them widens the window by one."""
        self._narrowed += 1 / self._narrowed

    def narrow(self, still_open: int) -> None:
        self._narrowed = max(1, still_open)
