"""Linear layers, split by output columns."""

from collections.abc import Sequence

from tprank.batch import Floats
from tprank.kernels.interface import Activation
from tprank.layers.shard import Shard
from tprank.weights.matrix import Matrix
from tprank.weights.panels import pack


class Linear:
    """The outputs of `matrices`, side by side, all computed on this rank."""

    def __init__(
        self,
        shard: Shard,
        matrices: Sequence[Matrix],
        activation: Activation = Activation.IDENTITY,
        *,
        gated: bool = False,
        accumulate: bool = False,
    ) -> None:
        self.panels = pack(matrices, shard.weights, shard.arena, gated=gated)
        self._matmul = shard.kernels.matmul
        self._arguments = (self.panels.weights, self.panels.bias, activation, gated, accumulate)

    def __call__(self, out: Floats, x: Floats) -> None:
        self._matmul(out, x, *self._arguments)


class GatheredLinear:
    """activation(matrix(x)), or activation(gate(x)) * matrix(x). Each rank computes its columns, and all get all."""

    def __init__(
        self,
        shard: Shard,
        matrix: Matrix,
        activation: Activation = Activation.IDENTITY,
        *,
        gate: Matrix | None = None,
        accumulate: bool = False,
    ) -> None:
        self._columns = shard.deal(matrix.outputs)
        self._mine = mine = self._columns.of(shard.rank)
        matrices = [gate[mine], matrix[mine]] if gate else [matrix[mine]]
        self._linear = Linear(shard, matrices, activation, gated=gate is not None, accumulate=accumulate)
        self._gather = shard.collectives.gather

    def __call__(self, out: Floats, x: Floats) -> None:
        """`out` is a gathered buffer."""
        self._linear(out[:, self._mine], x)
        self._gather(out, self._columns)
