"""One rank's part of the paged KV cache, in the native kernels' layout."""

import logging
import math

import numpy as np

from tprank.backends.interface import CacheLayout, Sight
from tprank.backends.rows import Rows
from tprank.batch import BLOCK_TOKENS, Floats, Ints
from tprank.kernels.interface import PANEL, STORAGE, Kernels, panels_for
from tprank.weights.memory import reserve

logger = logging.getLogger(__name__)


def bytes_per_token(layout: CacheLayout, dtype: str) -> int:
    return layout.layers * layout.heads * (layout.dim + panels_for(layout.dim) * PANEL) * STORAGE[dtype].itemsize


class HostCache:
    """A block takes memory once it is written."""

    def __init__(self, kernels: Kernels, layout: CacheLayout, dtype: str, blocks: int) -> None:
        storage = STORAGE[dtype]
        pages = ((layout.dim, BLOCK_TOKENS), (BLOCK_TOKENS, panels_for(layout.dim) * PANEL))
        self._keys, self._values = (
            reserve(math.prod(shape) * storage.itemsize, huge_pages=False).view(storage).reshape(shape)
            for shape in [(layout.layers, layout.heads, blocks, *page) for page in pages]
        )
        self._layers = list(zip(self._keys, self._values, strict=True))
        self._kernels = kernels
        self._overflowed = False

    def store(self, layer: int, qkv: Floats, rotation: Floats | None, places: Rows) -> None:
        keys, values = self._layers[layer]
        if self._kernels.rotate_and_store(qkv, rotation, places.slots, keys, values) and not self._overflowed:
            logger.warning("a key or value is too large for float16, so its logits are NaN: use --kv-dtype bfloat16")
            self._overflowed = True

    def attend(self, layer: int, out: Floats, queries: Floats, places: Rows, sight: Sight) -> None:
        keys, values = self._layers[layer]
        shifts = None
        if sight.bias is not None:
            shifts = np.zeros_like(places.positions) if sight.origin is None else sight.origin - places.positions
        self._kernels.attend(
            *(out, queries, keys, values, places.reach, places.sequences, places.tables),
            *(sight.group, sight.offset, sight.scale, sight.window, sight.softcap, sight.bias, shifts),
        )

    def copy_blocks(self, copies: Ints) -> None:
        for source, destination in copies.tolist():
            self._keys[:, :, destination] = self._keys[:, :, source]
            self._values[:, :, destination] = self._values[:, :, source]
