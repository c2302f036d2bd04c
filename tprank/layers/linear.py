"""Linear layers, split by output columns."""

from collections.abc import Callable, Sequence

import numpy as np

from tprank.batch import Floats
from tprank.kernels.interface import STORAGE, Activation
from tprank.kernels.tensors import widen
from tprank.layers.shard import Shard
from tprank.weights.checkpoint import Tensor
from tprank.weights.forms import shared_form
from tprank.weights.matrix import Matrix
from tprank.weights.panels import Panels, pack
from tprank.weights.quantised import QuantisedPanels, pack_quantised

Projection = Callable[[Floats, Floats], None]
"""Takes `out` and `x`."""


class Linear:
    """The outputs of `matrices`, which must share a form, side by side, all computed on this rank."""

    def __init__(
        self,
        shard: Shard,
        matrices: Sequence[Matrix],
        activation: Activation = Activation.IDENTITY,
        *,
        gated: bool = False,
        accumulate: bool = False,
    ) -> None:
        form = shared_form(matrices, shard.weights)
        assert form is not None
        self.panels: Panels | QuantisedPanels
        self._matmul: Callable[..., None]
        weights: tuple[object, ...]
        if form in STORAGE:
            self.panels = pack(matrices, form, shard.arena, gated=gated)
            self._matmul, weights = shard.kernels.matmul, (self.panels.weights,)
        else:
            self.panels = held = pack_quantised(matrices, form, shard.arena, shard.kernels, gated=gated)
            self._matmul = shard.kernels.matmul_quantised
            weights = (held.codes, held.scales, held.zeros, held.span, held.order)
        self._arguments = (*weights, self.panels.bias, activation, gated, accumulate)

    def __call__(self, out: Floats, x: Floats) -> None:
        self._matmul(out, x, *self._arguments)


def side_by_side(shard: Shard, matrices: Sequence[Matrix]) -> Projection:
    """One matmul, unless a checkpoint quantised the matrices differently."""
    if shared_form(matrices, shard.weights):
        return Linear(shard, matrices)
    stops = np.cumsum([matrix.outputs for matrix in matrices])
    parts = [Linear(shard, [matrix]) for matrix in matrices]

    def project(out: Floats, x: Floats) -> None:
        for part, columns in zip(parts, np.split(out, stops[:-1], axis=1), strict=True):
            part(columns, x)

    return project


def _gated(shard: Shard, gate: Matrix, up: Matrix, activation: Activation) -> Projection:
    if shared_form([gate, up], shard.weights):
        return Linear(shard, [gate, up], activation, gated=True)
    gate_part, up_part = Linear(shard, [gate], activation), Linear(shard, [up])

    def project(out: Floats, x: Floats) -> None:
        factors = np.empty_like(out)
        gate_part(factors, x)
        up_part(out, x)
        out *= factors

    return project


class GatheredLinear:
    """activation(matrix(x)), or activation(gate(x)) * matrix(x). Each rank computes its columns, and all get all.

    Without a gate the result may be added to `out`, or else divided by `divisors` [outputs].
    """

    def __init__(
        self,
        shard: Shard,
        matrix: Matrix,
        activation: Activation = Activation.IDENTITY,
        *,
        gate: Matrix | None = None,
        divisors: Tensor | None = None,
        accumulate: bool = False,
    ) -> None:
        self._columns = shard.deal(matrix.outputs)
        self._mine = mine = self._columns.of(shard.rank)
        if gate:
            self._linear = _gated(shard, gate[mine], matrix[mine], activation)
        else:
            self._linear = Linear(shard, [matrix[mine]], activation, accumulate=accumulate)
        self._divisors = widen(divisors.read())[mine] if divisors else None
        self._gather = shard.collectives.gather

    def __call__(self, out: Floats, x: Floats) -> None:
        """`out` is a gathered buffer."""
        self._linear(out[:, self._mine], x)
        if self._divisors is not None:
            out[:, self._mine] /= self._divisors
        self._gather(out, self._columns)
