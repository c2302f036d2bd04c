"""Ends a rank whose job has stopped moving, whatever its main thread is stuck in."""

import os
import threading
import time
from collections.abc import Callable

_NAP_SECONDS = 0.5
_MONITOR_FIRST_SECONDS = 2.0  # a stopped rank's exit monitor can name it, which we can't


class Watchdog:
    """It counts barriers, of which even the longest step has several a layer, so slow is not mistaken for stuck."""

    def __init__(
        self, beats: Callable[[], int], limit: float, report: Callable[[str], None], pulse: Callable[[], None]
    ) -> None:
        self.armed = False  # a download or a load may take any time
        self._beats = beats
        self._limit = limit + _MONITOR_FIRST_SECONDS
        self._report = report
        self._pulse = pulse
        threading.Thread(target=self._watch, name="tprank-watchdog", daemon=True).start()

    def _watch(self) -> None:
        seen, still_for = self._beats(), 0.0  # counted in naps, so a job that is suspended as a whole isn't blamed
        while still_for < self._limit:
            time.sleep(_NAP_SECONDS)
            self._pulse()
            beats = self._beats()
            still_for = still_for + _NAP_SECONDS if self.armed and beats == seen else 0.0
            seen = beats
        self._report(f"no progress for {still_for:g} s: another rank has stalled, or the link to it is down")
        os._exit(1)
