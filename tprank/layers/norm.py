"""RMS norm and layer norm. Every rank computes them whole, which costs less than a gather."""

from dataclasses import dataclass

from tprank.batch import Floats
from tprank.kernels.tensors import widen
from tprank.layers.shard import Shard
from tprank.weights.checkpoint import Tensor


@dataclass(frozen=True)
class NormSpec:
    weight: Tensor
    epsilon: float
    bias: Tensor | None = None
    centered: bool = False


class Norm:
    def __init__(self, shard: Shard, spec: NormSpec) -> None:
        bias = widen(spec.bias.read()) if spec.bias else None
        self._norm = shard.kernels.norm
        self._arguments = (widen(spec.weight.read()), bias, spec.epsilon, spec.centered)

    def __call__(self, out: Floats, x: Floats) -> None:
        self._norm(out, x, *self._arguments)
