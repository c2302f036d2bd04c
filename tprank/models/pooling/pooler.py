"""From an encoder's final states to a text's embedding or scores.

It runs on rank 0, a text at a time, so its bits depend on nothing but the text's own states. It is a thousandth of the
work, and keeps its weights unrounded whatever `--weights` says.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Floats
from tprank.kernels.dtypes import widen
from tprank.weights.checkpoint import Checkpoint

Vector = NDArray[Any]
Stage = Callable[[Vector], Vector]


def _weighted_mean(states: Floats, first: int) -> Vector:
    weights = np.arange(first + 1, len(states) + 1)
    mean: Vector = (states[first:] * weights[:, None]).sum(0) / weights.sum()
    return mean


POOLINGS: dict[str, Callable[[Floats, int], Vector]] = {
    "cls": lambda states, first: states[first],
    "max": lambda states, first: states[first:].max(0),
    "mean": lambda states, first: states[first:].sum(0) / (len(states) - first),
    "mean_sqrt_len_tokens": lambda states, first: states[first:].sum(0) / math.sqrt(len(states) - first),
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, first: states[-1],
}
"""Poolings by sentence-transformers' names. Each takes states [tokens, width] and the first token that counts."""


def identity(x: Vector) -> Vector:
    return x


def relu(x: Vector) -> Vector:
    return np.maximum(x, 0)


def gelu(x: Vector) -> Vector:
    erf = np.fromiter(map(math.erf, (x / math.sqrt(2)).ravel().tolist()), np.float64)
    result: Vector = x * (1 + erf.reshape(x.shape)) / 2
    return result


def sigmoid(x: Vector) -> Vector:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def softmax(x: Vector) -> Vector:
    powers = np.exp(x - x.max(-1, keepdims=True))
    shares: Vector = powers / powers.sum(-1, keepdims=True)
    return shares


def normalise(x: Vector) -> Vector:
    return x / max(math.sqrt((x * x).sum()), 1e-12)


def read_floats(checkpoint: Checkpoint, name: str, *shape: int) -> Vector:
    return widen(checkpoint.tensor(name, *shape).read()).astype(np.float64)


@dataclass(frozen=True)
class Dense:
    weight: Vector  # [outputs, inputs]
    bias: Vector | float
    activation: Stage
    shortcut: Stage | None = None  # of the input, added to the result

    @classmethod
    def read(
        cls, checkpoint: Checkpoint, name: str, shape: tuple[int, int], activation: Stage = identity, bias: bool = True
    ) -> Self:
        offsets = read_floats(checkpoint, f"{name}.bias", shape[0]) if bias else 0.0
        return cls(read_floats(checkpoint, f"{name}.weight", *shape), offsets, activation)

    def __call__(self, x: Vector) -> Vector:
        out = self.activation(x @ self.weight.T + self.bias)
        return out + self.shortcut(x) if self.shortcut else out


@dataclass(frozen=True)
class LayerNorm:
    weight: Vector
    bias: Vector | float
    epsilon: float = 1e-5

    def __call__(self, x: Vector) -> Vector:
        spread = np.sqrt(x.var(-1, keepdims=True) + self.epsilon)
        normed: Vector = (x - x.mean(-1, keepdims=True)) / spread * self.weight + self.bias
        return normed


@dataclass(frozen=True)
class Pooler:
    poolings: tuple[str, ...]  # their results lie side by side
    stages: tuple[Stage, ...]
    width: int  # of the result; what the stages give beyond it is dropped
    pools_prompt: bool = True

    def cut(self, width: int) -> Self:
        """With so many values, which are normalised again if the whole was."""
        if width == self.width:
            return self
        again = (lambda x: normalise(x[:width]),) if self.stages[-1:] == (normalise,) else ()
        return replace(self, stages=(*self.stages, *again), width=width)

    def __call__(self, states: Floats, prompt_length: int) -> Vector:
        """Pool a text's states [tokens, width], of which the first `prompt_length` are a prompt's."""
        first = 0 if self.pools_prompt else min(prompt_length, len(states) - 1)
        x = np.concatenate([POOLINGS[name](states, first) for name in self.poolings], dtype=np.float64)
        for stage in self.stages:
            x = stage(x)
        return x[: self.width]
