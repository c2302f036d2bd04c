"""The passes over a whole row of logits: by the native kernels, or in NumPy beside torch's."""

import math
from typing import Protocol

import numpy as np

from tprank.batch import Floats, Ints
from tprank.errors import TprankError
from tprank.kernels.interface import STRETCH

_STRIPES = 256


class LogitKernels(Protocol):
    """The sampler's part of `Kernels`. Unlike NumPy's `exp`, the native ones round alike on unlike processors."""

    def exponentiate(
        self, weights: Floats, sums: Floats, logits: Floats, peak: float, temperature: float, /
    ) -> None: ...

    def log_softmax(self, out: Floats, logits: Floats, /) -> bool: ...

    def top_k(self, ids: Ints, scores: Floats, /) -> None: ...


class NumpyKernels:
    def exponentiate(self, weights: Floats, sums: Floats, logits: Floats, peak: float, temperature: float, /) -> None:
        with np.errstate(over="ignore", under="ignore"):
            np.exp((logits - np.float32(peak)) / np.float32(temperature), out=weights)
        np.add.reduceat(weights, np.arange(0, len(weights), STRETCH), out=sums)

    def log_softmax(self, out: Floats, logits: Floats, /) -> bool:
        if not math.isfinite(top := logits.max()):
            return False
        _, sums = softmax_weights(logits, top, 1.0, self)
        np.subtract(logits, top, out=out)
        out -= np.float32(math.log(math.fsum(sums.tolist())))
        return True

    def top_k(self, ids: Ints, scores: Floats, /) -> None:
        # At least `count` scores reach the count-th largest of the stripes' peaks, which is far quicker to find.
        count, striped = len(ids), scores[: len(scores) - len(scores) % _STRIPES]
        peaks = striped.reshape(-1, _STRIPES).max(0) if len(striped) and count <= _STRIPES // 2 else scores
        candidates = np.flatnonzero(scores >= np.partition(peaks, -count)[-count])
        ids[:] = candidates[np.argsort(-scores[candidates], kind="stable")[:count]]


NUMPY = NumpyKernels()


def not_finite() -> TprankError:
    return TprankError("the model's output is not finite; if its weights are sound, try --kv-dtype bfloat16")


def log_softmax(logits: Floats, kernels: LogitKernels) -> Floats:
    if not kernels.log_softmax(logprobs := np.empty(len(logits), np.float32), logits):
        raise not_finite()
    return logprobs


def bounded(temperature: float) -> float:
    """A temperature that float32 can divide by."""
    return min(max(temperature, 1e-30), 1e30)


def softmax_weights(
    scores: Floats, top: np.float32, temperature: float, kernels: LogitKernels
) -> tuple[Floats, Floats]:
    """Unnormalised probabilities, of which the `top` score's is 1, and the sum of each stretch of them."""
    weights, sums = np.empty(len(scores), np.float32), np.empty(-(-len(scores) // STRETCH), np.float32)
    kernels.exponentiate(weights, sums, scores, float(top), bounded(temperature))
    return weights, sums


def largest(scores: Floats, count: int, kernels: LogitKernels = NUMPY) -> Ints:
    """The ids of the `count` largest scores, best first; among equals, the lowest id first."""
    kernels.top_k(ids := np.empty(min(count, len(scores)), np.int32), scores)
    return ids
