"""`tprank status --wait`."""

from concurrent.futures import wait
from contextlib import closing

from tprank.client import discovery
from tprank.client.run_monitor import RunMonitor
from tprank.client.session import Session
from tprank.errors import ServerUnavailable
from tprank.terminal import one_line, say

_LOOK_SECONDS = 0.25


def wait_ready(target: str | None, timeout: float | None, job: str | None) -> None:
    """Until a replica answers. Raises ServerUnavailable after `timeout`, or once the deployment or its job has died."""
    monitor, told = RunMonitor(discovery.locate(target), job), None
    with closing(Session(target, None)) as session:
        ready = session.wait_ready(timeout)
        while not wait([ready], _LOOK_SECONDS).done:
            if ending := monitor.ending():
                raise ServerUnavailable(ending)
            if monitor.last_ending not in (None, told):
                told = monitor.last_ending
                say(f"tprank: waiting for a new start; at the last one, {one_line(str(told))}")
        ready.result()
