"""RMS norm and layer norm. Every rank computes them whole, which costs less than a gather."""

from dataclasses import dataclass

import numpy as np

from tprank.backends.interface import Array, Projection
from tprank.kernels.tensors import widen
from tprank.layers.context import ParallelContext
from tprank.weights.tensors import Tensor


@dataclass(frozen=True)
class NormSpec:
    weight: Tensor
    epsilon: float
    bias: Tensor | None = None
    centered: bool = False
    offset: float = 0.0  # added to the weight
    scale: float = 1.0  # of the result


def build_norm(ctx: ParallelContext, spec: NormSpec | None) -> Projection:
    """Without a spec it only copies."""
    if spec is None:
        return _copy
    weight = (widen(spec.weight.read()) + np.float32(spec.offset)) * np.float32(spec.scale)
    bias = widen(spec.bias.read()) * np.float32(spec.scale) if spec.bias else None
    return ctx.backend.norm(weight, bias, spec.epsilon, spec.centered)


def _copy(out: Array, x: Array) -> None:
    out[:] = x
