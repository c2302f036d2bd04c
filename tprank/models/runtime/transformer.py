"""The transformer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tprank.backends.attention_metadata import AttentionMetadata
from tprank.backends.interface import Array, Cache, CacheLayout, Places
from tprank.batch import BLOCK_TOKENS, Ints
from tprank.layers.attention import Attention, CrossAttention
from tprank.layers.context import ParallelContext
from tprank.layers.mlp import Mlp, MoE, MoESpec
from tprank.layers.norm import build_norm
from tprank.layers.rotary import Rope
from tprank.models.blueprint import Buffers, Shapes
from tprank.models.spec import BlockSpec, StackSpec, Wiring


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

    def __init__(self, ctx: ParallelContext, spec: BlockSpec, layer: int, gathered: Buffers) -> None:
        self._attention_norm = build_norm(ctx, spec.attention_norm)
        self.attention = Attention(ctx, spec.attention, layer, gathered["heads"], accumulate=self.accumulates)
        self._cross_norm = build_norm(ctx, spec.cross_norm)
        self.cross = CrossAttention(ctx, spec.cross, layer, gathered["heads"]) if spec.cross else None
        self._mlp_norm = build_norm(ctx, spec.mlp_norm)
        self._mlp: Mlp | MoE
        if isinstance(spec.mlp, MoESpec):
            self._mlp = MoE(ctx, spec.mlp, gathered["experts"])
        else:
            self._mlp = Mlp(ctx, spec.mlp, gathered["hidden"], accumulate=self.accumulates)
        self._mine = ctx.partition(spec.attention.output.outputs).of(ctx.rank)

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

    def __init__(self, ctx: ParallelContext, spec: BlockSpec, layer: int, gathered: Buffers) -> None:
        super().__init__(ctx, spec, layer, gathered)
        self._after_attention, self._after_mlp = (build_norm(ctx, norm) for norm in spec.result_norms or ())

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


def stack_shapes(spec: StackSpec, max_rows: int, max_wanted: int = 0) -> Shapes:
    """The gathered buffers that a stack takes."""
    shapes = {
        "stream": (max_rows, spec.width),
        "wanted": (max_wanted, spec.width),
        "heads": (max_rows, spec.blocks[0].attention.query.outputs),
    }
    for block in spec.blocks:
        if isinstance(block.mlp, MoESpec):
            shapes["experts"] = (max_rows * block.mlp.active, block.mlp.ups[0].outputs)
        else:
            shapes["hidden"] = (max_rows, block.mlp.up.outputs)
    return shapes


class Stack:
    """Fill the first rows of `stream`, a gathered buffer, and gather them; then `run`.

    Unless the stack `remembers`, all its blocks use the cache's first layer.
    """

    def __init__(self, ctx: ParallelContext, spec: StackSpec, gathered: Buffers, *, remembers: bool = True) -> None:
        self._ctx = ctx
        self.blocks: list[Block] = []
        for layer, block in enumerate(spec.blocks):
            self.blocks.append(BLOCKS[spec.wiring](ctx, block, layer if remembers else 0, gathered))
            ctx.on_layer()
        self._norm = build_norm(ctx, spec.norm)

        attention = self.blocks[0].attention
        self.share = attention.share
        layers = len(spec.blocks) if remembers else 1
        self.cache_layout = CacheLayout(layers, len(self.share.kv_heads), spec.blocks[0].attention.head_dim)
        self.stream, self._wanted = gathered["stream"], gathered["wanted"]
        self._normed, self._own = (ctx.backend.empty(*self.stream.shape) for _ in range(2))
        self._qkv = ctx.backend.empty(len(self.stream), attention.qkv_width)
        self._mine = ctx.partition(spec.width).of(ctx.rank)
        self._ropes = {block.attention.rope for block in spec.blocks if block.attention.rope}

    def run(
        self, rows: AttentionMetadata, cache: Cache, wanted: Ints | None = None, source: AttentionMetadata | None = None
    ) -> Array:
        """The normed result of the `wanted` rows, by default all: this rank's own copy, valid until the next call.

        A slower rank may still be reading `stream`, so a gather or a barrier must come before it is filled again.
        """
        backend, count = self._ctx.backend, len(rows)
        rotations: dict[Rope | None, Array] = {None: None}
        for rope in self._ropes:
            rotations[rope] = backend.rotation(rows.positions, rope.frequencies, rope.scale)
        arrays = (self.stream[:count], self._normed[:count], self._own[:count], self._qkv[:count])
        step = Step(*arrays, cache, backend.locate(rows), source and backend.locate(source), rotations)

        *body, last = self.blocks
        last.enter(step)
        for block in body:
            block.store(step)
            block.finish(step)
        last.store(step)
        if wanted is not None and len(wanted) < count:  # the cache is complete, so only these rows go on
            if not len(wanted):
                return step.normed[:0]
            step = self._narrow(step, wanted, rows, source)
        last.finish(step)
        self._norm(step.normed, last.state(step))
        return step.normed

    def _narrow(self, step: Step, wanted: Ints, rows: AttentionMetadata, source: AttentionMetadata | None) -> Step:
        backend = self._ctx.backend
        index, stream = backend.put(wanted), self._wanted[: len(wanted)]
        stream[:, self._mine] = step.stream[index, self._mine]
        arrays = (stream, step.normed[index], step.own[index], step.qkv[index])
        return Step(*arrays, step.cache, backend.locate(rows[wanted]), source and backend.locate(source[wanted]), {})


class EncoderStack:
    """A stack in which every row sees all of its item. Items are whole, and nothing of them is kept."""

    def __init__(self, ctx: ParallelContext, spec: StackSpec, gathered: Buffers, max_items: int) -> None:
        self._stack = stack = Stack(ctx, spec, gathered, remembers=False)
        self.stream, self.share = stack.stream, stack.share
        self._cache = ctx.backend.cache(stack.cache_layout, len(stack.stream) // BLOCK_TOKENS + max_items)

    def run(self, starts: Ints, wanted: Ints | None = None) -> Array:
        """As `Stack.run`. Item i owns the rows starts[i]:starts[i + 1]."""
        return self._stack.run(AttentionMetadata.whole(starts), self._cache, wanted)
