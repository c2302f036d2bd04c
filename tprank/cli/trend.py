"""What a deployment has done lately, from successive readings of its totals."""

from collections import deque
from dataclasses import dataclass

from tprank.protocol import histogram
from tprank.protocol.wire import Body

RATE_SECONDS = 5.0
LATENCY_SECONDS = 60.0
QUANTILES = {"median": 0.5, "95%": 0.95, "99%": 0.99}


@dataclass(frozen=True)
class RankTime:
    """Shares of the recent wall time. The rest is idleness, and rank 0's work between steps."""

    replica: int
    rank: int
    host: str
    computing: float
    waiting: float


@dataclass(frozen=True)
class Recent:
    """None stands for a figure that nothing has been measured for."""

    generated_per_second: float | None
    prompt_per_second: float | None
    cache_hit_share: float | None
    latencies: dict[str, dict[str, float | None]]  # seconds, by histogram and quantile
    ranks: list[RankTime]


class Trend:
    """Each replica has its own history, timed by its own clock, because a restart sets its totals back to zero."""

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


def _rate(spans: list[tuple[Body, Body]], key: str) -> float | None:
    rates = [(new[key] - old[key]) / (new["uptime"] - old["uptime"]) for old, new in spans if old is not new]
    return sum(rates) if rates else None


def _rank_times(old: Body, new: Body) -> list[RankTime]:
    times = []
    for before, after in zip(old["ranks"], new["ranks"], strict=True):
        computed, waited = (after[key] - before[key] for key in ("compute_seconds", "wait_seconds"))
        seconds = max(new["uptime"] - old["uptime"], computed + waited) or 1
        times.append(RankTime(new["replica"], after["rank"], after["host"], computed / seconds, waited / seconds))
    return times
