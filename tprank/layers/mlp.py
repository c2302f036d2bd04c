"""The feed-forward half of a block."""

from dataclasses import dataclass

from tprank.batch import Floats
from tprank.kernels.interface import Activation
from tprank.layers.linear import GatheredLinear
from tprank.layers.shard import Shard
from tprank.weights.checkpoint import Tensor
from tprank.weights.matrix import Matrix


@dataclass(frozen=True)
class MlpSpec:
    up: Matrix
    down: Matrix
    activation: Activation
    gate: Matrix | None = None
    divisors: Tensor | None = None  # of the activation, where AWQ could not fold its scaling into a weight


class Mlp:
    def __init__(self, shard: Shard, spec: MlpSpec) -> None:
        self._up = GatheredLinear(shard, spec.up, spec.activation, gate=spec.gate, divisors=spec.divisors)
        self._down = GatheredLinear(shard, spec.down, accumulate=True)

    def __call__(self, residual: Floats, x: Floats, hidden: Floats) -> None:
        """residual += mlp(x). `residual` and `hidden` are gathered buffers."""
        self._up(hidden, x)
        self._down(residual, hidden)
