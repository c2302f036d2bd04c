"""One rank's part of the paged KV cache."""

import logging
import math

from tprank.batch import BLOCK_TOKENS, Ints
from tprank.kernels.interface import PANEL, STORAGE, panels_for
from tprank.weights.memory import reserve

logger = logging.getLogger(__name__)


def bytes_per_token(layers: int, heads: int, dim: int, dtype: str) -> int:
    return layers * heads * (dim + panels_for(dim) * PANEL) * STORAGE[dtype].itemsize


class KvCache:
    """`layers[i]` is layer i's keys and values, in the kernels' layout. A block takes memory once it is written."""

    def __init__(self, layers: int, heads: int, dim: int, dtype: str, blocks: int) -> None:
        storage = STORAGE[dtype]
        pages = ((dim, BLOCK_TOKENS), (BLOCK_TOKENS, panels_for(dim) * PANEL))
        self._keys, self._values = (
            reserve(math.prod(shape) * storage.itemsize, huge_pages=False).view(storage).reshape(shape)
            for shape in [(layers, heads, blocks, *page) for page in pages]
        )
        self.layers = list(zip(self._keys, self._values, strict=True))
        self._overflowed = False

    def copy_blocks(self, copies: Ints) -> None:
        for source, destination in copies.tolist():
            self._keys[:, :, destination] = self._keys[:, :, source]
            self._values[:, :, destination] = self._values[:, :, source]

    def report_overflow(self) -> None:
        if not self._overflowed:
            logger.warning("a key or value is too large for float16, so its logits are NaN: use --kv-dtype bfloat16")
        self._overflowed = True
