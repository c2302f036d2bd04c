"""The paged KV cache in the native kernels' layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tprank.backends.interface import AttentionMetadata, AttentionParams, CacheLayout, CacheView, KVCache
from tprank.batch import BLOCK_TOKENS, Floats, Ints
from tprank.kernels.interface import PANEL, STORAGE, Kernels, Stored, panels_for
from tprank.weights.memory import reserve

_STAGGERED_HEADS = 16
"""From so many heads in all layers, a spare page follows a block. Or a head's pages would share few of the processor's
cache sets."""


def page_shapes(layout: CacheLayout) -> list[tuple[int, int]]:
    """Of one head in one block: its keys' unless it is latent, and its values'."""
    values = BLOCK_TOKENS, panels_for(layout.dim) * PANEL
    return [values] if layout.latent else [(layout.dim, BLOCK_TOKENS), values]


class NativeCache(KVCache[Floats]):
    """One rank's part of the paged KV cache. It takes memory as it is written.

    A block's pages of all layers lie together. So the cache grows from one end, a huge page at a time.
    """

    def __init__(
        self,
        kernels: Kernels,
        layout: CacheLayout,
        dtype: str,
        blocks: int,
        stage: Callable[[Callable[[], Ints]], Ints],
        note_overflow: Callable[[], None],
    ) -> None:
        shapes, storage = page_shapes(layout), STORAGE[dtype]
        sizes, count = list(map(math.prod, shapes)), layout.layers * layout.heads
        held = count * sum(sizes)
        stride = held + (sizes[-1] if count >= _STAGGERED_HEADS else 0)
        memory = reserve(blocks * stride * storage.itemsize, huge_pages=True)
        self._blocks = memory.view(storage).reshape(blocks, stride)[:, :held]
        by_head = self._blocks.reshape(blocks, layout.layers, layout.heads, sum(sizes)).transpose(1, 2, 0, 3)
        keys, values = (
            by_head[..., part].reshape(*by_head.shape[:3], *shape)
            for part, shape in [(slice(sizes[0]), shapes[0]), (slice(-sizes[-1], None), shapes[-1])]
        )
        self.layers: list[tuple[Stored | None, Stored]] = [
            (None if layout.latent else keys[layer], values[layer]) for layer in range(layout.layers)
        ]
        self.kernels, self.stage, self.note_overflow = kernels, stage, note_overflow

    def view(self, metadata: AttentionMetadata) -> "NativeCacheView":
        return NativeCacheView(self, metadata)

    def copy_blocks(self, copies: Ints) -> None:
        for source, destination in copies.tolist():
            self._blocks[destination] = self._blocks[source]


@dataclass
class NativeCacheView(CacheView[Floats]):
    cache: NativeCache
    metadata: AttentionMetadata
    _shifts: dict[int | None, Ints] = field(default_factory=dict)  # of the rows' biases, by origin

    def store(self, layer: int, qkv: Floats, rotation: Floats | None) -> None:
        if self.cache.kernels.rotate_and_store(qkv, rotation, self.metadata.slot_mapping, *self.cache.layers[layer]):
            self.cache.note_overflow()

    def rotate(self, queries: Floats, rotation: Floats) -> None:
        keys, values = self.cache.layers[0]
        assert keys is not None
        self.cache.kernels.rotate_and_store(queries, rotation, self.metadata.slot_mapping, keys[:0], values[:0])

    def _shifts_from(self, origin: int | None) -> Ints:
        if origin not in self._shifts:
            positions = self.metadata.positions
            self._shifts[origin] = self.cache.stage(lambda: 0 * positions if origin is None else origin - positions)
        return self._shifts[origin]

    def attend(self, layer: int, out: Floats, queries: Floats, params: AttentionParams[Floats]) -> None:
        rows, shifts = self.metadata, None
        if params.bias is not None:
            shifts = self._shifts_from(params.origin)
        self.cache.kernels.attend(
            *(out, queries, *self.cache.layers[layer], rows.reach, rows.sequences, rows.block_tables),
            *(params.group, params.offset, params.scale, params.window, params.softcap, params.bias, shifts),
            None if params.sinks is None else params.sinks[0],
        )
