"""A small parent for each rank, which sees what a process can't tell of itself: that it was killed or stopped."""

import os
import signal
import time
from collections.abc import Callable, Iterable
from typing import NoReturn

from tprank.launcher.environment import die_with_parent

_POLL_SECONDS = 0.05


def fork_under_monitor(stall_timeout: float, forwarded: Iterable[int], report: Callable[[str], None]) -> None:
    """Return in a child process. The caller's own process stays behind, and ends when the child does."""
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
            hint = ", perhaps for lack of memory" if number == signal.SIGKILL else ""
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
