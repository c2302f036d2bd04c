"""A mixture of experts (MoE)."""

from dataclasses import dataclass, replace
from typing import Self

from tprank.backends.interface import Buffer
from tprank.errors import StartupError
from tprank.kernels.interface import Activation
from tprank.layers.context import BufferRows, CacheSlot, ForwardPass, Mixer, MixerSpec, ParallelContext
from tprank.layers.norm import NormSpec, reading
from tprank.weights.formats.registry import common_format
from tprank.weights.matrix import Matrix


@dataclass(frozen=True)
class MoESpec(MixerSpec):
    router: Matrix
    gates: list[Matrix]
    ups: list[Matrix]
    downs: list[Matrix]
    activation: Activation
    top_k: int  # experts that a token visits
    normalise: bool  # whether their weights sum to 1

    def matrices(self) -> list[Matrix]:
        return [self.router, *self.gates, *self.ups, *self.downs]

    def buffers(self, rows: int) -> BufferRows:
        return BufferRows({("hidden", self.ups[0].outputs): rows * self.top_k})

    def after(self, norm: NormSpec | None) -> Self:
        gates, ups = ([reading(norm, matrix) for matrix in side] for side in (self.gates, self.ups))
        return replace(self, gates=gates, ups=ups)

    def build(self, ctx: ParallelContext, rows: int, slot: CacheSlot) -> "MoE":
        return MoE(ctx, self)


class MoE(Mixer):
    """Every expert is split by columns, so ranks have equal work whatever the router says. Each rank has the router."""

    def __init__(self, ctx: ParallelContext, spec: MoESpec) -> None:
        for gate, up in zip(spec.gates, spec.ups, strict=True):
            if not common_format([gate, up], ctx.weights):
                raise StartupError(
                    f"{gate.weight.name} and {up.weight.name} are quantised differently, which tprank can't serve in "
                    "an expert: use --weights int8"
                )
        self._ctx, self._hidden = ctx, ctx.gathered["hidden", spec.ups[0].outputs]
        self._count, self._top_k, self._normalise = spec.router.outputs, spec.top_k, spec.normalise
        self._inner, self._outer = ctx.partition(spec.ups[0].outputs), ctx.partition(spec.downs[0].outputs)
        inner, outer = self._inner.of(ctx.rank), self._outer.of(ctx.rank)
        self._router = ctx.backend.linear([spec.router])
        gates, ups = [gate[inner] for gate in spec.gates], [up[inner] for up in spec.ups]
        self._experts = ctx.backend.experts(gates, ups, [down[outer] for down in spec.downs], spec.activation)

    def __call__(self, out: Buffer, x: Buffer, step: ForwardPass) -> None:
        ctx = self._ctx
        scores, hidden = ctx.backend.empty(len(x), self._count), self._hidden[: len(x) * self._top_k]
        self._router(scores, x)
        routing = self._experts.route(scores, self._top_k, self._normalise)
        routing.gate_up(hidden[:, self._inner.of(ctx.rank)], x)
        ctx.collectives.gather(hidden, self._inner, self._experts.rounding)
        routing.down(out[:, self._outer.of(ctx.rank)], hidden)
        ctx.collectives.gather(out, self._outer)
