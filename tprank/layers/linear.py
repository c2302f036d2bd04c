"""Linear layers, split among the ranks by output columns."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from tprank.backends.interface import Buffer, Projection
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import Activation
from tprank.layers.context import ParallelContext
from tprank.parallel.rounding import Rounding
from tprank.weights.formats.registry import common_format
from tprank.weights.matrix import Matrix
from tprank.weights.tensors import Tensor


def fused_linear(ctx: ParallelContext, matrices: Sequence[Matrix]) -> Projection:
    """All the matrices' outputs side by side, on this rank. One matmul, unless they are quantised differently."""
    if common_format(matrices, ctx.weights):
        return ctx.backend.linear(matrices)
    bounds = list(pairwise(accumulate((matrix.outputs for matrix in matrices), initial=0)))
    parts = [ctx.backend.linear([matrix]) for matrix in matrices]

    def project(out: Buffer, x: Buffer) -> None:
        for part, (start, stop) in zip(parts, bounds, strict=True):
            part(out[:, start:stop], x)

    return project


def _gated_linear(ctx: ParallelContext, gate: Matrix, up: Matrix, activation: Activation) -> Projection:
    backend = ctx.backend
    if common_format([gate, up], ctx.weights):
        return backend.linear([gate, up], activation, gated=True)
    gate_part, up_part = backend.linear([gate], activation), backend.linear([up])

    def project(out: Buffer, x: Buffer) -> None:
        factors = backend.empty(*out.shape)
        gate_part(factors, x)
        up_part(out, x)
        backend.gate(out, out, factors)

    return project


class ColumnParallelLinear:
    """activation(matrix(x)) / divisors, or activation(gate(x)) * matrix(x). Each rank computes some columns."""

    def __init__(
        self,
        ctx: ParallelContext,
        matrix: Matrix,
        activation: Activation = Activation.IDENTITY,
        *,
        gate: Matrix | None = None,
        divisors: Tensor | None = None,
    ) -> None:
        self._columns = ctx.partition(matrix.outputs)
        self._mine = mine = self._columns.of(ctx.rank)
        self.rounding: Rounding = None  # of x, by the matmul
        if gate:
            self._linear = _gated_linear(ctx, gate[mine], matrix[mine], activation)
        else:
            linear = ctx.backend.linear([matrix[mine]], activation)
            self._linear, self.rounding = linear, linear.rounding
        self._divisors = ctx.backend.upload(widen(divisors.read())[None, mine]) if divisors else None
        self._backend, self._gather = ctx.backend, ctx.collectives.gather

    def __call__(self, out: Buffer, x: Buffer, rounding: Rounding = None) -> None:
        """Project x into the gathered buffer `out`, which is to be read only by a matmul with this `rounding`."""
        mine = out[:, self._mine]
        self._linear(mine, x)
        if self._divisors is not None:
            self._backend.divide(mine, mine, self._divisors)
        self._gather(out, self._columns, rounding)
