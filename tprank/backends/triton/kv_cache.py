"""The paged KV cache under the Triton kernels. It lies in memory as torch's does."""

from functools import cached_property

import torch
from torch import Tensor

from tprank.backends.interface import AttentionMetadata, AttentionParams, CacheLayout, CacheView, KVCache
from tprank.backends.torch.kv_cache import TorchCache
from tprank.backends.torch.transfers import staged
from tprank.backends.triton.tiles import Tiles, padded_rows
from tprank.batch import Ints
from tprank.kernels.triton import attention, paging, rope

_LEAST_TABLE_ROOM = 1 << 15
"""A step's array has room for this many block numbers, or for a power of four times that: few sizes need recording."""


class TritonCache(KVCache[Tensor]):
    def __init__(self, memory: TorchCache, layout: CacheLayout, tiles: Tiles, dtype: torch.dtype) -> None:
        """`dtype` is that of the queries."""
        self._memory, self.layout, self.slots, self.layers = memory, layout, memory.slots, memory.slots.unbind()
        self.tile = tiles.attention(layout.dim, max(dtype.itemsize, self.slots.itemsize), layout.latent)
        self.programs = tiles.attention_programs(max(1, layout.heads))

    def view(self, metadata: AttentionMetadata) -> "TritonCacheView":
        return TritonCacheView(self, metadata)

    def copy_blocks(self, copies: Ints) -> None:
        self._memory.copy_blocks(copies)


class TritonCacheView(CacheView[Tensor]):
    def __init__(self, cache: TritonCache, rows: AttentionMetadata) -> None:
        self._cache, readers, tile_queries = cache, max(1, cache.layout.readers), cache.tile.queries
        items = paging.work_items(rows.reach, rows.sequences, rows.window, readers, tile_queries)
        self._packed = paging.pack(items, *rows.arrays)
        self.table_room = _LEAST_TABLE_ROOM
        while self.table_room < rows.block_tables.size:
            self.table_room *= 4
        self._size = paging.most_without_tables(padded_rows(len(rows)), readers, tile_queries) + self.table_room

    @cached_property
    def step(self) -> Tensor:
        """The rows as the kernels read them, on the device."""
        step = torch.empty(self._size, dtype=torch.int32, device=self._cache.slots.device)
        self.copy_to(step)
        return step

    def copy_to(self, step: Tensor) -> None:
        """Put these rows in the place of another view's, which has the same bucket of rows and `table_room`."""
        step[: len(self._packed)].copy_(staged(torch.from_numpy(self._packed), step.device), non_blocking=True)

    def store(self, layer: int, qkv: Tensor, rotation: Tensor | None) -> None:
        if kv_heads := self._cache.layout.heads:
            rope.rotate_and_store(qkv, rotation, self.step, self._cache.layers[layer], kv_heads)

    def rotate(self, queries: Tensor, rotation: Tensor) -> None:
        rope.rotate_and_store(queries, rotation, self.step, self._cache.layers[0], 0)

    def attend(self, layer: int, out: Tensor, queries: Tensor, params: AttentionParams[Tensor]) -> None:
        if not out.numel():
            return
        cache = self._cache
        heads = attention.Heads(cache.layout.heads, params.group, params.offset, cache.layout.readers)
        scoring = attention.Scoring(
            params.scale, params.window, params.softcap, params.bias, params.origin, params.sinks
        )
        attention.attend(out, queries, cache.layers[layer], self.step, heads, scoring, cache.tile, cache.programs)
