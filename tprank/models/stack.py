"""Blocks over one residual stream, and a last norm: the body of every native model."""

from tprank.backends.interface import Array, Cache, CacheLayout
from tprank.backends.rows import Rows
from tprank.batch import BLOCK_TOKENS, Ints
from tprank.layers.mlp import MixtureSpec
from tprank.layers.norm import build_norm
from tprank.layers.positions import Rope
from tprank.layers.shard import Shard
from tprank.models.blocks import BLOCKS, Block, Step
from tprank.models.blueprint import Buffers, Shapes
from tprank.models.spec import StackSpec


def stack_shapes(spec: StackSpec, max_rows: int, max_wanted: int = 0) -> Shapes:
    """The gathered buffers that a stack takes."""
    shapes = {
        "stream": (max_rows, spec.width),
        "wanted": (max_wanted, spec.width),
        "heads": (max_rows, spec.blocks[0].attention.query.outputs),
    }
    for block in spec.blocks:
        if isinstance(block.mlp, MixtureSpec):
            shapes["experts"] = (max_rows * block.mlp.active, block.mlp.ups[0].outputs)
        else:
            shapes["hidden"] = (max_rows, block.mlp.up.outputs)
    return shapes


class Stack:
    """Fill the first rows of `stream`, a gathered buffer, and gather them; then `run`.

    Unless the stack `remembers`, all its blocks use the cache's first layer.
    """

    def __init__(self, shard: Shard, spec: StackSpec, gathered: Buffers, *, remembers: bool = True) -> None:
        self._shard = shard
        self.blocks: list[Block] = []
        for layer, block in enumerate(spec.blocks):
            self.blocks.append(BLOCKS[spec.wiring](shard, block, layer if remembers else 0, gathered))
            shard.on_block()
        self._norm = build_norm(shard, spec.norm)

        attention = self.blocks[0].attention
        self.share = attention.share
        layers = len(spec.blocks) if remembers else 1
        self.cache_layout = CacheLayout(layers, len(self.share.kv_heads), spec.blocks[0].attention.head_dim)
        self.stream, self._wanted = gathered["stream"], gathered["wanted"]
        self._normed, self._own = (shard.backend.empty(*self.stream.shape) for _ in range(2))
        self._qkv = shard.backend.empty(len(self.stream), attention.qkv_width)
        self._mine = shard.deal(spec.width).of(shard.rank)
        self._ropes = {block.attention.rope for block in spec.blocks if block.attention.rope}

    def run(self, rows: Rows, cache: Cache, wanted: Ints | None = None, source: Rows | None = None) -> Array:
        """The normed result of the `wanted` rows, by default all: this rank's own copy, valid until the next call.

        A slower rank may still be reading `stream`, so a gather or a barrier must come before it is filled again.
        """
        backend, count = self._shard.backend, len(rows)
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

    def _narrow(self, step: Step, wanted: Ints, rows: Rows, source: Rows | None) -> Step:
        backend = self._shard.backend
        index, stream = backend.put(wanted), self._wanted[: len(wanted)]
        stream[:, self._mine] = step.stream[index, self._mine]
        arrays = (stream, step.normed[index], step.own[index], step.qkv[index])
        return Step(*arrays, step.cache, backend.locate(rows[wanted]), source and backend.locate(source[wanted]), {})


class EncoderStack:
    """A stack in which every row sees all of its item. Items are whole, and nothing of them is kept."""

    def __init__(self, shard: Shard, spec: StackSpec, gathered: Buffers, max_items: int) -> None:
        self._stack = stack = Stack(shard, spec, gathered, remembers=False)
        self.stream, self.share = stack.stream, stack.share
        self._cache = shard.backend.cache(stack.cache_layout, len(stack.stream) // BLOCK_TOKENS + max_items)

    def run(self, starts: Ints, wanted: Ints | None = None) -> Array:
        """As `Stack.run`. Item i owns the rows starts[i]:starts[i + 1]."""
        return self._stack.run(Rows.whole(starts), self._cache, wanted)
