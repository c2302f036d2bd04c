"""The feed-forward half of a block: one network, or a mixture of experts.

Both run as `contract(out, expand(x))`, with a gather between the two.
"""

from dataclasses import dataclass

from tprank.backends.interface import Array, Routing
from tprank.errors import StartupError
from tprank.kernels.interface import Activation
from tprank.layers.context import ParallelContext
from tprank.layers.linear import ColumnParallelLinear
from tprank.weights.forms import shared_form
from tprank.weights.matrix import Matrix
from tprank.weights.tensors import Tensor


@dataclass(frozen=True)
class MlpSpec:
    up: Matrix
    down: Matrix
    activation: Activation
    gate: Matrix | None = None
    divisors: Tensor | None = None  # of the activation, where AWQ could not fold its scaling into a weight

    def matrices(self) -> list[Matrix]:
        return [self.up, self.down, *filter(None, [self.gate])]


@dataclass(frozen=True)
class MoESpec:
    router: Matrix
    gates: list[Matrix]
    ups: list[Matrix]
    downs: list[Matrix]
    activation: Activation
    active: int  # experts that a token visits
    normalise: bool  # whether their weights sum to 1

    def matrices(self) -> list[Matrix]:
        return [self.router, *self.gates, *self.ups, *self.downs]


class Mlp:
    """`hidden` is a gathered buffer, and so is the `out` of `contract`."""

    def __init__(self, ctx: ParallelContext, spec: MlpSpec, hidden: Array, *, accumulate: bool) -> None:
        self._up = ColumnParallelLinear(ctx, spec.up, spec.activation, gate=spec.gate, divisors=spec.divisors)
        self.contract = ColumnParallelLinear(ctx, spec.down, accumulate=accumulate)
        self._hidden = hidden

    def expand(self, x: Array) -> Array:
        hidden = self._hidden[: len(x)]
        self._up(hidden, x)
        return hidden


class MoE:
    """Every expert is split by columns, so ranks have equal work whatever the router says. Each rank has the router."""

    def __init__(self, ctx: ParallelContext, spec: MoESpec, hidden: Array) -> None:
        for gate, up in zip(spec.gates, spec.ups, strict=True):
            if not shared_form([gate, up], ctx.weights):
                raise StartupError(
                    f"{gate.weight.name} and {up.weight.name} are quantised differently, which tprank can't serve in "
                    "an expert: use --weights int8"
                )
        self._ctx, self._hidden = ctx, hidden
        self._count, self._active, self._normalise = spec.router.outputs, spec.active, spec.normalise
        self._inner, self._outer = ctx.partition(spec.ups[0].outputs), ctx.partition(spec.downs[0].outputs)
        inner, outer = self._inner.of(ctx.rank), self._outer.of(ctx.rank)
        self._router = ctx.backend.linear([spec.router])
        gates, ups = [gate[inner] for gate in spec.gates], [up[inner] for up in spec.ups]
        self._experts = ctx.backend.experts(gates, ups, [down[outer] for down in spec.downs], spec.activation)

    def expand(self, x: Array) -> tuple[Array, Routing]:
        ctx = self._ctx
        scores = ctx.backend.empty(len(x), self._count)
        self._router(scores, x)
        routing = self._experts.route(scores, self._active, self._normalise)
        hidden = self._hidden[: len(x) * self._active]
        self._experts.expand(hidden[:, self._inner.of(ctx.rank)], x, routing)
        ctx.collectives.gather(hidden, self._inner)
        return hidden, routing

    def contract(self, out: Array, expanded: tuple[Array, Routing]) -> None:
        """It adds to `out`."""
        self._experts.contract(out[:, self._outer.of(self._ctx.rank)], *expanded)
        self._ctx.collectives.gather(out, self._outer)
