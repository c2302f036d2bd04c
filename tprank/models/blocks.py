"""One block for each wiring. A block runs in two halves: `store` for every row, `finish` for those that go on.

The stream is a gathered buffer that ranks update in place. That is safe because a gather lies between each norm, in
which every rank reads all of it, and the next layer that writes to it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tprank.backends.interface import Array, Cache, Places
from tprank.layers.attention import Attention, CrossAttention
from tprank.layers.mlp import Mixture, MixtureSpec, Mlp
from tprank.layers.norm import build_norm
from tprank.layers.positions import Rope
from tprank.layers.shard import Shard
from tprank.models.blueprint import Buffers
from tprank.models.spec import BlockSpec, Wiring


@dataclass(slots=True)
class Step:
    """One pass through a stack. Arrays have a row for each of its tokens."""

    stream: Array  # gathered
    normed: Array
    own: Array  # as wide as the stream, for a wiring's own use
    qkv: Array
    cache: Cache
    places: Places
    source: Places | None  # what cross-attention sees
    rotations: dict[Rope | None, Array]


class Block:
    """Pre-norm. The other wirings say how they differ."""

    accumulates = True

    def __init__(self, shard: Shard, spec: BlockSpec, layer: int, gathered: Buffers) -> None:
        self._attention_norm = build_norm(shard, spec.attention_norm)
        self.attention = Attention(shard, spec.attention, layer, gathered["heads"], accumulate=self.accumulates)
        self._cross_norm = build_norm(shard, spec.cross_norm)
        self.cross = CrossAttention(shard, spec.cross, layer, gathered["heads"]) if spec.cross else None
        self._mlp_norm = build_norm(shard, spec.mlp_norm)
        self._mlp: Mlp | Mixture
        if isinstance(spec.mlp, MixtureSpec):
            self._mlp = Mixture(shard, spec.mlp, gathered["experts"])
        else:
            self._mlp = Mlp(shard, spec.mlp, gathered["hidden"], accumulate=self.accumulates)
        self._mine = shard.deal(spec.attention.output.outputs).of(shard.rank)

    @staticmethod
    def enter(step: Step) -> None:
        """Before the first block."""

    @staticmethod
    def state(step: Step) -> Array:
        """The array that holds x between blocks."""
        return step.stream

    def store(self, step: Step) -> None:
        self._attention_norm(step.normed, self.state(step))
        self.attention.store(step.qkv, step.normed, step.places, step.rotations[self.attention.rope], step.cache)

    def finish(self, step: Step) -> None:
        self._join(step, self.attention.output, self.attention.attend(step.qkv, step.places, step.cache))
        if self.cross:
            self._cross_norm(step.normed, step.stream)
            self.cross.ask(step.qkv, step.normed)
            self._join(step, self.cross.output, self.cross.attend(step.qkv, step.source, step.cache))
        self._mlp_norm(step.normed, step.stream)
        self._join(step, self._mlp.contract, self._mlp.expand(step.normed))

    def _join(self, step: Step, output: Callable[[Array, Any], None], inner: object) -> None:
        output(step.stream, inner)


class PostNormBlock(Block):
    """A branch is added to its normed input."""

    def _join(self, step: Step, output: Callable[[Array, Any], None], inner: object) -> None:
        step.stream[:, self._mine] = step.normed[:, self._mine]
        output(step.stream, inner)


class ParallelBlock(Block):
    """Both branches read the stream as the block found it."""

    def store(self, step: Step) -> None:
        super().store(step)
        self._mlp_norm(step.own, step.stream)

    def finish(self, step: Step) -> None:
        self.attention.output(step.stream, self.attention.attend(step.qkv, step.places, step.cache))
        self._mlp.contract(step.stream, self._mlp.expand(step.own))


class SandwichBlock(Block):
    """A branch's result is normed whole. So the stream gathers only that, and each rank keeps an x of its own."""

    accumulates = False

    def __init__(self, shard: Shard, spec: BlockSpec, layer: int, gathered: Buffers) -> None:
        super().__init__(shard, spec, layer, gathered)
        self._after_attention, self._after_mlp = (build_norm(shard, norm) for norm in spec.result_norms or ())

    @staticmethod
    def enter(step: Step) -> None:
        step.own[:] = step.stream

    @staticmethod
    def state(step: Step) -> Array:
        return step.own

    def finish(self, step: Step) -> None:
        self.attention.output(step.stream, self.attention.attend(step.qkv, step.places, step.cache))
        self._after_attention(step.normed, step.stream)
        step.own += step.normed
        self._mlp_norm(step.normed, step.own)
        self._mlp.contract(step.stream, self._mlp.expand(step.normed))
        self._after_mlp(step.normed, step.stream)
        step.own += step.normed


BLOCKS: dict[Wiring, type[Block]] = {
    Wiring.PRE_NORM: Block,
    Wiring.POST_NORM: PostNormBlock,
    Wiring.PARALLEL: ParallelBlock,
    Wiring.SANDWICH: SandwichBlock,
}
