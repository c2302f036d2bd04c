"""The paged KV cache in the native kernels' layout."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

from tprank.backends.interface import AttentionMetadata, AttentionParams, CacheLayout, CacheView, KVCache
from tprank.batch import BLOCK_TOKENS, Floats, Ints
from tprank.kernels.interface import PANEL, STORAGE, Kernels, Stored, panels_for
from tprank.weights.memory import reserve


def page_shapes(layout: CacheLayout) -> list[tuple[int, int]]:
    """Of one head in one block: its keys' unless it is latent, and its values'."""
    values = BLOCK_TOKENS, panels_for(layout.dim) * PANEL
    return [values] if layout.latent else [(layout.dim, BLOCK_TOKENS), values]


class NativeCache(KVCache[Floats]):
    """One rank's part of the paged KV cache. A block takes memory once it is written."""

    def __init__(
        self,
        kernels: Kernels,
        layout: CacheLayout,
        dtype: str,
        blocks: int,
        stage: Callable[[Callable[[], Ints]], Ints],
        note_overflow: Callable[[], None],
    ) -> None:
        storage = STORAGE[dtype]
        self._pages = [
            reserve(math.prod(shape) * storage.itemsize, huge_pages=False).view(storage).reshape(shape)
            for shape in [(layout.layers, layout.heads, blocks, *page) for page in page_shapes(layout)]
        ]
        self.layers: list[tuple[Stored | None, Stored]] = [
            (None if layout.latent else keys, values)
            for keys, values in zip(self._pages[0], self._pages[-1], strict=True)
        ]
        self.kernels, self.stage, self.note_overflow = kernels, stage, note_overflow

    def view(self, metadata: AttentionMetadata) -> "NativeCacheView":
        return NativeCacheView(self, metadata)

    def copy_blocks(self, copies: Ints) -> None:
        for source, destination in copies.tolist():
            for pages in self._pages:
                pages[:, :, destination] = pages[:, :, source]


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
