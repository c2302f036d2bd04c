"""A mixture of experts on the host: each expert multiplies the rows that chose it, and no others.

A row's experts are added in the order of their indices, so its bits don't depend on the batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tprank.backends.interface import Projection
from tprank.batch import Floats


@dataclass(frozen=True)
class Visits:
    """Every visit of a row to an expert, ordered by expert."""

    rows: NDArray[np.intp]  # [T * k]
    runs: list[tuple[int, slice]]  # each visited expert, and its visits
    of_row: NDArray[np.intp]  # [T, k]: a row's visits
    weights: Floats  # [T, k]


class HostExperts:
    def __init__(self, expanders: Sequence[Projection], contractors: Sequence[Projection]) -> None:
        self._expanders = expanders
        self._contractors = contractors

    def route(self, scores: Floats, k: int, normalise: bool) -> Visits:
        chosen = np.sort(np.argsort(-scores, axis=1, kind="stable")[:, :k], axis=1)
        with np.errstate(invalid="ignore"):  # a row that overflowed stays NaN
            odds = np.exp(scores.astype(np.float64) - scores.max(axis=1, keepdims=True))
        picked = np.take_along_axis(odds, chosen, axis=1)
        totals = (picked if normalise else odds).cumsum(axis=1)[:, -1:]  # unlike sum, always in one order
        return self.assign(chosen, (picked / totals).astype(np.float32))

    def assign(self, chosen: NDArray[np.intp], weights: Floats) -> Visits:
        k = chosen.shape[1]
        order = np.argsort(chosen.ravel(), kind="stable")
        counts = np.bincount(chosen.ravel())
        runs = [
            (expert, slice(stop - count, stop))
            for expert, (count, stop) in enumerate(zip(counts.tolist(), counts.cumsum().tolist(), strict=True))
            if count
        ]
        return Visits(order // k, runs, np.argsort(order).reshape(-1, k), weights)

    def expand(self, hidden: Floats, x: Floats, routing: Visits) -> None:
        visitors = x[routing.rows]
        for expert, visits in routing.runs:
            self._expanders[expert](hidden[visits], visitors[visits])

    def contract(self, out: Floats, hidden: Floats, routing: Visits) -> None:
        results = np.empty((len(hidden), out.shape[1]), np.float32)
        for expert, visits in routing.runs:
            self._contractors[expert](results[visits], hidden[visits])
        total = np.zeros_like(out)
        for visits_now, weights in zip(routing.of_row.T, routing.weights.T, strict=True):
            total += results[visits_now] * weights[:, None]
        out += total
