"""A deployment, read again and again through its restarts, stalls and stops."""

import time
from collections.abc import Generator
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from tprank.cli.trend import Recent, Trend
from tprank.client import discovery
from tprank.client.session import Session
from tprank.errors import TprankError
from tprank.protocol.address import Address
from tprank.protocol.endpoint import READY
from tprank.protocol.wire import Body

ANSWER_SECONDS = 30
UNAVAILABLE = "unavailable"

_SILENT_SECONDS = 3.0


@dataclass(frozen=True)
class Reading:
    """`stats` and `recent` are there together, or not at all. Under a `note` of silence they are the last known."""

    model: str
    state: str
    note: str
    replicas: list[str]
    restarts: int
    stats: Body | None
    recent: Recent | None


def readings(location: Path | Address, interval: float) -> Generator[Reading, None, None]:
    """One each `interval` seconds, whether or not the server has answered: rank 0 does so only between steps."""
    trend = Trend()
    model, restarts, fault = str(location), 0, ""
    question: Future[Body] | None = None
    stats = recent = None
    with closing(Session(location, ANSWER_SECONDS)) as session:
        while True:
            began = time.monotonic()
            if question is None:
                question, asked = session.stats(), began
            if wait([question], interval).done:
                try:
                    stats, fault = _with_histograms(question.result()), ""
                    recent = trend.add(stats, asked, time.monotonic())
                except TprankError as error:
                    stats, recent, fault = None, None, str(error)
                question = None

            states = []
            with suppress(TprankError):  # the question fails too, and says why
                endpoint = discovery.read(location)
                states = [replica.state for replica in endpoint.replicas]
                model, restarts = endpoint.model or model, endpoint.restarts
            silence = time.monotonic() - asked if question else 0
            if question and states and READY not in states:
                stats = recent = None
                state, note = states[0], ""
            elif fault:
                state, note = UNAVAILABLE, fault
            elif silence > _SILENT_SECONDS:
                state, note = "silent", f"no answer for {silence:.0f} s: a long step, or a rank has stalled"
            else:
                state, note = "connecting" if stats is None else "draining" if stats["draining"] else READY, ""
            yield Reading(model, state, note, states, restarts, stats, recent)
            time.sleep(max(0, began + interval - time.monotonic()))


def _with_histograms(stats: Body) -> Body:
    if "token_seconds" not in stats:
        raise TprankError("this server runs an older tprank, which keeps too few figures; use `tprank status` alone")
    return stats
