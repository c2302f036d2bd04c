"""A deployment's stats, read again and again through its restarts, stalls and stops, and their recent trend."""

import time
from collections import deque
from collections.abc import Generator
from concurrent.futures import Future, wait
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from tprank.client import discovery
from tprank.client.session import Session
from tprank.errors import TprankError
from tprank.protocol import histogram
from tprank.protocol.address import Address
from tprank.protocol.endpoint import READY
from tprank.protocol.wire import Body

RATE_SECONDS = 5.0
LATENCY_SECONDS = 60.0
QUANTILES = {"median": 0.5, "95%": 0.95, "99%": 0.99}

ANSWER_SECONDS = 30
UNAVAILABLE = "unavailable"

_SILENT_SECONDS = 3.0


@dataclass(frozen=True)
class RankTime:
    """A rank's shares of the recent wall time. The rest is idleness, and rank 0's work between steps."""

    replica: int
    rank: int
    host: str
    computing: float
    waiting: float


@dataclass(frozen=True)
class Recent:
    """A deployment's recent rates and latencies. None stands for a figure that nothing has been measured for."""

    generated_per_second: float | None
    prompt_per_second: float | None
    cache_hit_share: float | None
    latencies: dict[str, dict[str, float | None]]  # seconds, by histogram and quantile
    ranks: list[RankTime]


class Trend:
    """Recent figures from totals. Each replica has its own history and clock, as a restart zeroes its totals."""

    def __init__(self) -> None:
        self._histories: dict[int, deque[Body]] = {}
        self._asked = 0.0

    def add(self, stats: Body, asked: float, answered: float) -> Recent:
        """Take a reading, with the times of our own clock between which it was made."""
        before, self._histories = self._histories, {}
        for replica in stats["replicas"]:
            history = before.get(replica["replica"], deque())
            if replica["uptime"] < answered - self._asked or (history and replica["uptime"] <= history[-1]["uptime"]):
                history.clear()
            history.append(replica)
            while history[0] is not _ago(history, LATENCY_SECONDS):
                history.popleft()
            self._histories[replica["replica"]] = history
        self._asked = asked

        short = [(_ago(history, RATE_SECONDS), history[-1]) for history in self._histories.values()]
        long = [(history[0], history[-1]) for history in self._histories.values()]
        prompts, hits = (
            sum(new[key] - old[key] for old, new in long) for key in ("tokens_prompt", "tokens_from_cache")
        )
        return Recent(
            generated_per_second=_rate(short, "tokens_generated"),
            prompt_per_second=_rate(short, "tokens_prompt"),
            cache_hit_share=hits / prompts if prompts else None,
            latencies={
                name: quantiles(histogram.total([histogram.since(old[name], new[name]) for old, new in long]))
                for name in histogram.NAMES
            },
            ranks=[time for old, new in short for time in _rank_times(old, new)],
        )


def quantiles(counted: histogram.Histogram) -> dict[str, float | None]:
    return {label: histogram.quantile(counted, share) for label, share in QUANTILES.items()}


def _ago(history: deque[Body], seconds: float) -> Body:
    """The newest reading that is at least so much older than the last, else the oldest."""
    return next((old for old in reversed(history) if history[-1]["uptime"] - old["uptime"] >= seconds), history[0])


def _rate(pairs: list[tuple[Body, Body]], key: str) -> float | None:
    rates = [(new[key] - old[key]) / (new["uptime"] - old["uptime"]) for old, new in pairs if old is not new]
    return sum(rates) if rates else None


def _rank_times(old: Body, new: Body) -> list[RankTime]:
    times = []
    for before, after in zip(old["ranks"], new["ranks"], strict=True):
        computed, waited = (after[key] - before[key] for key in ("compute_seconds", "wait_seconds"))
        seconds = max(new["uptime"] - old["uptime"], computed + waited) or 1
        times.append(RankTime(new["replica"], after["rank"], after["host"], computed / seconds, waited / seconds))
    return times


@dataclass(frozen=True)
class Reading:
    """A deployment at one time. `stats` and `recent` come together; under a `note` of silence, as last known."""

    model: str
    state: str
    note: str
    replicas: list[str]
    restarts: int
    stats: Body | None
    recent: Recent | None


def readings(location: Path | Address, interval: float) -> Generator[Reading, None, None]:
    """A reading each `interval` seconds, whether or not the server has answered, as it does only between steps."""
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
                    stats, fault = question.result(), ""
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
                state, note = ("silent", f"no answer came for {silence:.0f} s: a step is long, or a rank stalled")
            else:
                state, note = "connecting" if stats is None else "draining" if stats["draining"] else READY, ""
            yield Reading(model, state, note, states, restarts, stats, recent)
            time.sleep(max(0, began + interval - time.monotonic()))
