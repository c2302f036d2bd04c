"""Linear layers, split by output columns."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from tprank.backends.interface import Array, Projection
from tprank.kernels.interface import Activation
from tprank.kernels.tensors import widen
from tprank.layers.context import ParallelContext
from tprank.weights.forms import shared_form
from tprank.weights.matrix import Matrix
from tprank.weights.tensors import Tensor


def side_by_side(ctx: ParallelContext, matrices: Sequence[Matrix]) -> Projection:
    """All their outputs, on this rank. One matmul, unless a checkpoint quantised the matrices differently."""
    if shared_form(matrices, ctx.weights):
        return ctx.backend.linear(matrices)
    bounds = list(pairwise(accumulate((matrix.outputs for matrix in matrices), initial=0)))
    parts = [ctx.backend.linear([matrix]) for matrix in matrices]

    def project(out: Array, x: Array) -> None:
        for part, (start, stop) in zip(parts, bounds, strict=True):
            part(out[:, start:stop], x)

    return project


def _gated(ctx: ParallelContext, gate: Matrix, up: Matrix, activation: Activation) -> Projection:
    backend = ctx.backend
    if shared_form([gate, up], ctx.weights):
        return backend.linear([gate, up], activation, gated=True)
    gate_part, up_part = backend.linear([gate], activation), backend.linear([up])

    def project(out: Array, x: Array) -> None:
        factors = backend.empty(*out.shape)
        gate_part(factors, x)
        up_part(out, x)
        out *= factors

    return project


class ColumnParallelLinear:
    """activation(matrix(x)), or activation(gate(x)) * matrix(x). Each rank computes its columns, and all get all.

    Without a gate the result may be added to `out`, or else divided by `divisors` [outputs].
    """

    def __init__(
        self,
        ctx: ParallelContext,
        matrix: Matrix,
        activation: Activation = Activation.IDENTITY,
        *,
        gate: Matrix | None = None,
        divisors: Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        self._columns = ctx.partition(matrix.outputs)
        self._mine = mine = self._columns.of(ctx.rank)
        if gate:
            self._linear = _gated(ctx, gate[mine], matrix[mine], activation)
        else:
            self._linear = ctx.backend.linear([matrix[mine]], activation, accumulate=accumulate)
        self._divisors = ctx.backend.put(widen(divisors.read())[mine]) if divisors else None
        self._gather = ctx.collectives.gather

    def __call__(self, out: Array, x: Array) -> None:
        """`out` is a gathered buffer."""
        self._linear(out[:, self._mine], x)
        if self._divisors is not None:
            out[:, self._mine] /= self._divisors
        self._gather(out, self._columns)
