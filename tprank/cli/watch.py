"""`tprank status --watch`: a screen on a terminal, and a line a reading anywhere else."""

import contextlib
import math
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict

from rich.console import Console
from rich.live import Live

from tprank.cli import dashboard, output
from tprank.cli.readings import UNAVAILABLE, Reading, readings
from tprank.client import discovery
from tprank.client.run_monitor import RunMonitor
from tprank.client.session import Session
from tprank.errors import ServerUnavailable
from tprank.protocol.endpoint import READY
from tprank.terminal import one_line, say

Show = Callable[[Reading], None]


def watch(
    target: str | None, wait: bool, job: str | None, seconds: float | None, interval: float, as_json: bool
) -> bool:
    """Until Ctrl-C, which is a success, or for `seconds`, which is one if the deployment is ready then."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is restored
    deadline = math.inf if seconds is None else time.monotonic() + seconds
    found = wait
    try:
        if wait and discovery.locate(target) is None:
            wait_ready(None, seconds, job)
        location = discovery.find(target)
        monitor = RunMonitor(location, job) if wait else None
        with _display(as_json) as show, contextlib.closing(readings(location, interval)) as source:
            for reading in source:
                if reading.state == UNAVAILABLE and not found:  # a mistyped name, rather than a stopped server
                    raise ServerUnavailable(reading.note)
                if reading.state == READY:  # the wait is over, and the watch outlasts restarts and stops
                    monitor = None
                elif monitor and (ending := monitor.ending()):
                    raise ServerUnavailable(ending)
                found = found or reading.state not in ("connecting", "silent")
                show(reading)
                if time.monotonic() >= deadline:
                    return reading.state == READY
    except KeyboardInterrupt:
        pass
    return True


def wait_ready(target: str | None, timeout: float | None, job: str | None) -> None:
    """`tprank status --wait`: the client's wait, which also tells how an earlier run ended."""

    def tell(ending: str) -> None:
        say(f"tprank: waiting for a new start; at the last one, {one_line(ending)}")

    with contextlib.closing(Session(target, None)) as session:
        session.wait_ready(timeout, job, tell).result()


@contextlib.contextmanager
def _display(as_json: bool) -> Iterator[Show]:
    console = Console(highlight=False)
    if as_json:
        yield lambda reading: output.write_json({"time": time.time()} | asdict(reading))
    elif sys.stdout.isatty() and console.is_terminal and not console.is_dumb_terminal:
        with _screen(console) as show:
            yield show
    else:
        header = iter([dashboard.HEADER])  # not before the first reading, which may be an error
        yield lambda reading: output.write("\n".join([*header, dashboard.line(reading)]))


@contextlib.contextmanager
def _screen(console: Console) -> Iterator[Show]:
    view = dashboard.Dashboard()

    def show(reading: Reading) -> None:
        view.reading = reading
        live.refresh()

    def suspend(*_: object) -> None:
        live.stop()
        os.kill(os.getpid(), signal.SIGSTOP)
        live.start(refresh=True)

    with Live(view, console=console, screen=True, refresh_per_second=2) as live:  # between readings, for resizes
        before = signal.signal(signal.SIGTSTP, suspend)
        try:
            yield show
        finally:
            signal.signal(signal.SIGTSTP, before)
