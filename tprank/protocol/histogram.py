"""Durations counted in fixed buckets, as `stats` carries them. Unlike percentiles, these can be added and subtracted.

A histogram is `{"bounds": [...], "counts": [...], "sum": seconds}`. `counts[i]` is of the durations above
`bounds[i - 1]` and up to `bounds[i]`; one more count, the last, is of those above every bound.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import TypedDict

BOUNDS = tuple(float(f"{digits}e{power}") for power in range(-3, 3) for digits in (1, 1.5, 2, 3, 5, 7))
"""The buckets' upper bounds: from 1 ms to 700 s, in steps of about a half."""

NAMES = ("first_token_seconds", "token_seconds", "request_seconds")
"""The histograms in `stats`."""


class Histogram(TypedDict):
    bounds: list[float]
    counts: list[int]
    sum: float


def empty() -> Histogram:
    return {"bounds": list(BOUNDS), "counts": [0] * (len(BOUNDS) + 1), "sum": 0.0}


def observe(histogram: Histogram, seconds: float, times: int = 1) -> None:
    histogram["counts"][bisect_left(histogram["bounds"], seconds)] += times
    histogram["sum"] += seconds * times


def total(histograms: Sequence[Histogram]) -> Histogram:
    """The sum of one or more histograms with the same bounds."""
    counts = [sum(column) for column in zip(*(histogram["counts"] for histogram in histograms), strict=True)]
    return {"bounds": histograms[0]["bounds"], "counts": counts, "sum": sum(each["sum"] for each in histograms)}


def since(earlier: Histogram, later: Histogram) -> Histogram:
    """What was observed between two readings of one histogram."""
    counts = [after - before for before, after in zip(earlier["counts"], later["counts"], strict=True)]
    return {"bounds": later["bounds"], "counts": counts, "sum": later["sum"] - earlier["sum"]}


def quantile(histogram: Histogram, share: float) -> float | None:
    """A quantile, linear within its bucket as Prometheus's is, and at most the last bound. None without counts."""
    bounds, counts = histogram["bounds"], histogram["counts"]
    if not any(counts):
        return None
    left = share * sum(counts)
    for low, high, count in zip([0.0, *bounds], bounds, counts, strict=False):
        if count and left <= count:
            return low + (high - low) * left / count
        left -= count
    return bounds[-1]
