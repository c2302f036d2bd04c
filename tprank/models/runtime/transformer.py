"""The body of every native model: input embeddings, layers of residual branches, and a final norm.

Every rank keeps a residual of its own, and adds each branch's gathered output to it.
"""

from collections import Counter
from dataclasses import replace
from functools import reduce
from operator import or_

from tprank.backends.interface import AttentionMetadata, Buffer, CacheLayout, KVCache, StateMetadata
from tprank.batch import BLOCK_TOKENS, Ints
from tprank.layers.attention import HeadShape
from tprank.layers.context import BufferRows, CacheSlot, ForwardPass, ParallelContext
from tprank.layers.embedding import VocabParallelEmbedding
from tprank.layers.linear import ColumnParallelLinear
from tprank.layers.norm import build_norm
from tprank.models.spec import BranchSpec, InputEmbeddingSpec, LayerSpec, TransformerSpec
from tprank.weights.matrix import Matrix

_MOST_PADDING = 1.1


def transformer_buffers(spec: TransformerSpec, rows: int) -> BufferRows:
    mixers = (branch.mixer.buffers(rows) for layer in spec.layers for branch in layer.branches)
    return reduce(or_, mixers, BufferRows({("output", spec.width): rows}))


def plan_cache(
    spec: TransformerSpec, max_context: int, stage: range | None = None
) -> tuple[tuple[int, ...], list[CacheSlot]]:
    """The window of each cache group, 0 for full attention, and the slot of each layer, or of a stage's.

    A group holds layers of one window. All groups have as many layers, so that their blocks can come from one pool.
    Alike layers are dealt to their groups in turn, so that any stage has about as many of each.
    """
    attentions = {index: layer.attention for index, layer in enumerate(spec.layers) if layer.attention}
    windows = {
        index: each.window if each.window and each.window < max_context else 0 for index, each in attentions.items()
    }
    counts = Counter(windows.values())
    size = max(
        size
        for size in range(1, min(counts.values()) + 1)
        if sum(-(-count // size) * size for count in counts.values()) <= _MOST_PADDING * len(windows)
    )
    groups: list[int] = []
    slots = dict.fromkeys(stage or range(len(spec.layers)), CacheSlot(0, 0))
    for window, count in counts.items():
        own = -(-count // size)
        for number, index in enumerate(index for index in slots if windows.get(index) == window):
            slots[index] = CacheSlot(len(groups) + number % own, number // own)
        groups += [window] * own
    for number, index in enumerate(index for index in slots if spec.layers[index].recurrent):
        slots[index] = CacheSlot(0, number)
    return tuple(groups), list(slots.values())


class Branch:
    def __init__(self, ctx: ParallelContext, spec: BranchSpec, width: int, rows: int, slot: CacheSlot) -> None:
        self._backend, self._scale, self._normed_residual = ctx.backend, spec.scale, spec.normed_residual
        self.norm = build_norm(ctx.backend, spec.norm)
        self.mixer = spec.mixer.build(ctx, rows, slot)
        self._post_norm = build_norm(ctx.backend, spec.post_norm) if spec.post_norm else None
        self._scratch = ctx.scratch("branch", rows, width)

    def __call__(self, residual: Buffer, x: Buffer, normed: Buffer, output: Buffer, step: ForwardPass) -> None:
        self.norm(normed, x)
        self.mixer(output, normed, step)
        if self._post_norm:
            self._post_norm(scratch := self._scratch[: len(x)], output)
            output = scratch
        if self._scale != 1:
            self._backend.multiply(scratch := self._scratch[: len(x)], output, self._scale)
            output = scratch
        self._backend.add(residual, normed if self._normed_residual else residual, output)


class TransformerLayer:
    def __init__(self, ctx: ParallelContext, spec: LayerSpec, width: int, rows: int, slot: CacheSlot) -> None:
        self.branches = [Branch(ctx, branch, width, rows, slot) for branch in spec.branches]
        self._backend = ctx.backend
        self._input = ctx.scratch("layer input", rows, width) if spec.parallel else None

    def __call__(self, residual: Buffer, normed: Buffer, output: Buffer, step: ForwardPass) -> None:
        x = residual
        if self._input is not None:
            self._backend.copy(x := self._input[: len(residual)], residual)
        for branch in self.branches:
            branch(residual, x, normed, output, step)

    def store(self, residual: Buffer, normed: Buffer, step: ForwardPass) -> None:
        """Only fill the cache."""
        self.branches[0].norm(normed, residual)
        self.branches[0].mixer.store(normed, step)


class Transformer:
    """Fill the first rows of `residual`, then `run`."""

    def __init__(self, ctx: ParallelContext, spec: TransformerSpec, rows: int, slots: list[CacheSlot]) -> None:
        self._backend = backend = ctx.backend
        self.layers: list[TransformerLayer] = []
        for layer, slot in zip(spec.layers, slots, strict=True):
            self.layers.append(TransformerLayer(ctx, layer, spec.width, rows, slot))
            ctx.on_layer()
        self._norm = build_norm(backend, spec.norm)
        self.residual, self._normed = backend.empty(rows, spec.width), backend.empty(rows, spec.width)
        self._output = ctx.gathered["output", spec.width]

        attentions = spec.attentions
        shape = attentions[0].shape if attentions else HeadShape(1, 1, 1)  # a hybrid's stage may have none
        layers = max(
            (1 + slot.layer for layer, slot in zip(spec.layers, slots, strict=True) if layer.attention), default=0
        )
        self.share = shape.share(ctx)
        self.cache_layout = CacheLayout(layers, len(self.share.kv_heads), shape.dim, shape.latent)
        if states := [layer.recurrent.state(ctx) for layer in spec.layers if layer.recurrent]:
            (state,) = set(states)
            self.cache_layout = replace(self.cache_layout, state=replace(state, layers=len(states)))
        self._ends_recurrent = bool(spec.layers[-1].recurrent)
        self._ropes = {attention.rope for attention in attentions if attention.rope}

    def run(
        self,
        cache: KVCache,
        groups: list[AttentionMetadata],
        wanted: Ints | None = None,
        source: AttentionMetadata | None = None,
        states: StateMetadata | None = None,
    ) -> Buffer:
        """The normed result of the `wanted` rows, by default all: this rank's own copy, valid until the next call."""
        count, step = len(groups[0]), self._forward_pass(cache, groups, source, states)
        residual, normed, output = self.residual[:count], self._normed[:count], self._output[:count]

        def through(layers: list[TransformerLayer]) -> None:
            for layer in layers:
                layer(residual, normed, output, step)

        if wanted is None:
            through(self.layers)
        elif len(wanted) == count:  # as in every step that only decodes
            views = [*step.caches, *filter(None, [step.source]), *filter(None, [step.states])]
            self._backend.repeat((self, cache), views, [*step.rotations.values()], lambda: through(self.layers))
        else:  # in the last layer the other rows need only complete the cache, unless it has a state to move on
            whole = len(self.layers) - (not self._ends_recurrent)
            through(self.layers[:whole])
            for last in self.layers[whole:]:
                last.store(residual, normed, step)
            if not (count := len(wanted)):
                return normed[:0]
            self._backend.take_rows(residual[:count], residual, wanted)
            residual, normed, output = residual[:count], normed[:count], output[:count]
            step = self._forward_pass(cache, [group[wanted] for group in groups], source and source[wanted], None)
            through(self.layers[whole:])
        self._norm(normed, residual)
        return normed

    def _forward_pass(
        self,
        cache: KVCache,
        groups: list[AttentionMetadata],
        source: AttentionMetadata | None,
        states: StateMetadata | None,
    ) -> ForwardPass:
        positions = groups[0].positions
        rotations = {rope: self._backend.rotation(positions, rope.frequencies, rope.scale) for rope in self._ropes}
        views, source_view = [cache.view(group) for group in groups], cache.view(source) if source else None
        return ForwardPass(
            views, source_view, rotations, cache.states.view(states) if cache.states and states else None
        )


class BidirectionalTransformer(Transformer):
    """A transformer in which a row sees all of its item, or a window around itself.

    Items are whole, so all layers use one passing cache.
    """

    def __init__(self, ctx: ParallelContext, spec: TransformerSpec, rows: int, max_items: int) -> None:
        windows = [attention.window or 0 for attention in spec.attentions]
        self._windows = sorted({0, *windows})
        super().__init__(ctx, spec, rows, [CacheSlot(self._windows.index(window), 0) for window in windows])
        self._cache = ctx.backend.cache(self.cache_layout, rows // BLOCK_TOKENS + max_items)

    def encode(self, starts: Ints) -> Buffer:
        """The normed result of all rows, of which item i owns starts[i]:starts[i + 1]."""
        whole = AttentionMetadata.bidirectional(starts)
        return self.run(self._cache, [whole, *map(whole.centred, self._windows[1:])])


def embedding_buffers(spec: InputEmbeddingSpec, rows: int) -> BufferRows:
    widths = {"tokens": spec.tokens.inputs}
    if spec.project_in:
        widths["output"] = spec.project_in.outputs
    if isinstance(spec.positions, Matrix):
        widths["positions"] = spec.positions.inputs
    return BufferRows(dict.fromkeys(widths.items(), rows))


class InputEmbedding:
    """From tokens and positions to the first residual. `tokens` is the spec's table, which an LM head may share."""

    def __init__(self, ctx: ParallelContext, spec: InputEmbeddingSpec, tokens: VocabParallelEmbedding) -> None:
        self._ctx, self.tokens, self._scale, self._width = ctx, tokens, spec.scale, spec.tokens.inputs
        self._norm = build_norm(ctx.backend, spec.norm) if spec.norm else None
        self._project_in = ColumnParallelLinear(ctx, spec.project_in) if spec.project_in else None
        self._learned = self._computed = None
        if isinstance(spec.positions, Matrix):
            self._learned = VocabParallelEmbedding(ctx, spec.positions)
        elif spec.positions is not None:
            self._computed = ctx.backend.upload(spec.positions)

    def __call__(self, residual: Buffer, tokens: Ints, positions: Ints) -> None:
        backend, gathered, (rows, width) = self._ctx.backend, self._ctx.gathered, residual.shape
        self.tokens.look_up(found := gathered["tokens", self._width][:rows], tokens)
        words = backend.empty(rows, self._width) if self._project_in else residual
        backend.multiply(words, found, self._scale)
        if self._norm:
            self._norm(words, words)
        if self._project_in:
            self._project_in(found := gathered["output", width][:rows], words)
            backend.copy(residual, found)
        if self._learned:
            self._learned.look_up(found := gathered["positions", width][:rows], positions)
            backend.add(residual, residual, found)
        elif self._computed is not None:
            backend.take_rows(found := backend.empty(rows, width), self._computed, positions)
            backend.add(residual, residual, found)
