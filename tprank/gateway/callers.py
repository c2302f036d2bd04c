"""Whose turns an HTTP request takes at the server."""

import contextlib
from collections import Counter
from collections.abc import Iterator

SHARES = 8
"""The most clients that one caller's single prompts count as; and again, its lists."""


class Callers:
    """A caller is an address and a `user`. Several people may hide behind one, so a request gets turns of its own.

    But a caller's shares are few, or it would gain by opening more connections. Further requests join the lightest.
    """

    def __init__(self) -> None:
        self._prompts: Counter[str] = Counter()  # open, by share

    @contextlib.contextmanager
    def share(self, address: str, user: str, prompts: int) -> Iterator[str]:
        """The name to send a request under, for as long as it is open."""
        names = [f"{address} {prompts > 1} {number} {user}" for number in range(SHARES)]
        name = min(names, key=self._prompts.__getitem__)
        self._prompts[name] += prompts
        try:
            yield name
        finally:
            self._prompts[name] -= prompts
            if not self._prompts[name]:
                del self._prompts[name]
