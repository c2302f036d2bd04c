"""The paged KV cache in the native kernels' layout."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tprank.backends.interface import AttentionMetadata, AttentionParams, CacheLayout, CacheView, KVCache
from tprank.backends.native.prefault import Prefaulter
from tprank.batch import BLOCK_TOKENS, Floats, Ints
from tprank.kernels.interface import PANEL, STORAGE, Kernels, Pages, ScaledPages, Stored, panels_for
from tprank.weights.memory import reserve

_STAGGERED_HEADS = 16
"""From so many heads in all layers, a spare page follows a block. Or a head's pages would share few of the processor's
cache sets."""


def head_record(layout: CacheLayout, dtype: str) -> np.dtype[Any]:
    """What a block holds of one head: a page of keys unless it is latent, one of values, and in int8 their scales.

    Latents have no int8, and take float16 in its place.
    """
    shapes = {"keys": (layout.dim, BLOCK_TOKENS), "values": (BLOCK_TOKENS, panels_for(layout.dim) * PANEL)}
    if layout.latent:
        return np.dtype([("values", STORAGE["float16" if dtype == "int8" else dtype], shapes["values"])])
    if dtype != "int8":
        return np.dtype([(name, STORAGE[dtype], shape) for name, shape in shapes.items()])
    scales = [(f"scales of {name}", np.float32, BLOCK_TOKENS) for name in shapes]
    return np.dtype([*scales, *((name, np.int8, shape) for name, shape in shapes.items())])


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
        record, count = head_record(layout, dtype), layout.layers * layout.heads
        held = count * record.itemsize
        stride = held + (record["values"].itemsize if count >= _STAGGERED_HEADS else 0)
        memory = reserve(blocks * stride, huge_pages=True)
        self._blocks = memory.reshape(blocks, stride)[:, :held]
        self._prefaulter, self._block_bytes = Prefaulter(memory), stride
        by_head = self._blocks.view(record).reshape(blocks, layout.layers, layout.heads).transpose(1, 2, 0)

        def halves(records: Stored) -> tuple[Pages | None, Pages]:
            def pages(name: str) -> Pages:
                own = records[name]
                return ScaledPages(own, records[f"scales of {name}"]) if own.dtype == np.int8 else own

            return None if layout.latent else pages("keys"), pages("values")

        self.layers = [halves(layer) for layer in by_head]
        self.headless = halves(np.empty((0, blocks), record))  # to which `rotate_and_store` stores nothing
        self._record, self._rooms = record, dict[int, tuple[Stored, Stored]]()
        self.kernels, self.stage, self.note_overflow = kernels, stage, note_overflow

    def room_for(self, selected: int) -> tuple[Stored, Stored]:
        """The scratch keys and values of `Kernels.attend_selected`, which all layers share."""
        if selected not in self._rooms:
            page = self._record["values"]
            memory = reserve(2 * panels_for(selected) * page.itemsize, huge_pages=True).view(page.base)
            keys, values = memory.reshape(2, 1, -1, *page.shape)
            self._rooms[selected] = keys.reshape(1, -1, *page.shape[::-1]), values
        return self._rooms[selected]

    def view(self, metadata: AttentionMetadata) -> "NativeCacheView":
        return NativeCacheView(self, metadata)

    def in_use(self, block_tables: Ints) -> AbstractContextManager[None]:
        return self._prefaulter.step((int(block_tables.max(initial=-1)) + 1) * self._block_bytes)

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
        self.cache.kernels.rotate_and_store(queries, rotation, self.metadata.slot_mapping, *self.cache.headless)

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
            *(None if params.sinks is None else params.sinks[0], rows.first),
        )

    def select(self, layer: int, selection: Floats, queries: Floats, weights: Floats) -> None:
        self.cache.kernels.select_positions(selection, queries, *self._latents_and_rows(layer), weights)

    def attend_selected(
        self, layer: int, out: Floats, queries: Floats, params: AttentionParams[Floats], selection: Floats
    ) -> None:
        room = self.cache.room_for(selection.shape[1])
        self.cache.kernels.attend_selected(out, selection, queries, *self._latents_and_rows(layer), params.scale, *room)

    def _latents_and_rows(self, layer: int) -> tuple[Stored, Ints, Ints, Ints, int]:
        (_, latents), rows = self.cache.layers[layer], self.metadata
        assert isinstance(latents, np.ndarray)
        return latents, rows.reach, rows.sequences, rows.block_tables, rows.first
