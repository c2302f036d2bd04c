"""What ends a rank that can't end itself: its exit monitor, a small parent process, and its watchdog thread."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from tprank.launcher.environment import die_with_parent
from tprank.parallel.limits import address_space_hint

_POLL_SECONDS = 0.05

_NAP_SECONDS = 0.5
_MONITOR_FIRST_SECONDS = 2.0  # a stopped rank's exit monitor can name it, which we can't


def fork_under_monitor(stall_timeout: float, forwarded: Iterable[int], report: Callable[[str], None]) -> None:
    """Fork, and return in the child. The parent stays behind as its exit monitor, and ends when the child does.

    It sees what a process can't tell of itself: that it was killed or stopped.
    """
    launcher, monitor = os.getppid(), os.getpid()
    child = os.fork()
    if child == 0:
        die_with_parent(monitor, signal.SIGKILL)
        return
    for number in forwarded:
        signal.signal(number, lambda received, _: os.kill(child, received))
    _monitor(child, launcher, stall_timeout, report)


def _monitor(child: int, launcher: int, stall_timeout: float, report: Callable[[str], None]) -> NoReturn:
    stopped_for: float | None = None  # counted in our own naps, so a job that is suspended as a whole isn't blamed
    while True:
        pid, status = os.waitpid(child, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid and os.WIFEXITED(status):
            os._exit(os.WEXITSTATUS(status))
        if pid and os.WIFSIGNALED(status):
            number = os.WTERMSIG(status)
            hint = ", perhaps for lack of memory" if number == signal.SIGKILL else address_space_hint()
            report(f"killed by signal {number} ({signal.strsignal(number)}){hint}")
            os._exit(1)
        if pid:
            stopped_for = 0.0 if os.WIFSTOPPED(status) else None
        if stopped_for is not None:
            stopped_for += _POLL_SECONDS
        if os.getppid() != launcher or (stopped_for or 0) > stall_timeout:
            os.kill(child, signal.SIGKILL)
            report(f"stopped by a signal for {stall_timeout:g} s" if stopped_for else "its launcher is gone")
            os._exit(1)
        time.sleep(_POLL_SECONDS)


class Watchdog:
    """Ends a rank whose job has stopped moving, whatever its main thread is stuck in.

    It counts barriers, of which even the longest step has several a layer, so slow is not mistaken for stuck.
    """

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
