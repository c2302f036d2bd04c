"""The tile that each kernel takes, by the shapes of its operands."""

from dataclasses import dataclass

import torch

from tprank.kernels.triton import attention
from tprank.kernels.triton.common import blocks, padded
from tprank.kernels.triton.matmul import Tile

_WIDEST = Tile(256, 128, 64, 8, 4)
_SMALLER = Tile(64, 64, 128, 4, 4), Tile(64, 32, 128, 4, 6)

NARROW_TILES = (
    (Tile(128, 16, 128, 4, 4), Tile(64, 16, 256, 4, 4), Tile(32, 16, 256, 4, 5)),
    (Tile(128, 32, 128, 4, 4), Tile(64, 32, 128, 4, 6)),
    (Tile(128, 64, 128, 8, 4), *_SMALLER),
    (_WIDEST, Tile(128, 128, 64, 8, 4), Tile(128, 64, 128, 8, 3), *_SMALLER),
)
"""The tiles of 16-bit weights, by the rows of the first. Later ones are for too few outputs to fill a GPU."""

FLOAT32_TILES = ((Tile(32, 16, 32, 4, 3),), (Tile(64, 64, 16, 8, 3), Tile(32, 16, 32, 4, 3)))

SINGLE_TILE = Tile(64, 64, 32, 8, 4)
"""The tile of every matmul, on a GPU where the others don't give the same bits."""

BUCKETS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
"""The numbers of rows that are recorded. A step of more keeps a GPU busy while Python launches its kernels."""


def padded_rows(rows: int) -> int:
    return next((bucket for bucket in BUCKETS if rows <= bucket), rows)


@dataclass(frozen=True)
class Tiles:
    multiprocessors: int
    shared_bytes: int  # the most shared memory that a program can have
    single: bool = False

    @classmethod
    def of(cls, device: torch.device) -> "Tiles":
        if device.type == "cpu":  # the interpreter runs one program at a time
            return cls(1, 2**20)
        properties = torch.cuda.get_device_properties(device)
        shared_bytes = properties.shared_memory_per_block_optin  # type: ignore[attr-defined]
        return cls(properties.multi_processor_count, shared_bytes)

    def every_matmul(self, itemsize: int) -> list[Tile]:
        tiles = dict.fromkeys(tile for line in self._lines(itemsize) for tile in line)
        return [self._fitted(tile, itemsize) for tile in tiles]

    def matmul(self, rows: int, outputs: int, itemsize: int, matrices: int = 1) -> Tile:
        """The tile for so many rows of each of so many matrices, whose weights have this size."""
        lines = self._lines(itemsize)
        line = next((line for line in lines if rows <= line[0].rows), lines[-1])
        for tile in line:
            if matrices * blocks(rows, tile.rows) * blocks(outputs, tile.outputs) >= 0.7 * self.multiprocessors:
                break
        return self._fitted(tile, itemsize)

    def attention(self, dim: int, itemsize: int, latent: bool) -> attention.Tile:
        """The tile for heads of this size, in a cache or with queries of this `itemsize`, whichever is larger."""
        size = padded(dim // 2 + 1) * itemsize
        if itemsize == 4:
            return attention.Tile(16, 16, 8, 1)
        if latent:  # too few queries for Hopper's wgmma, which ptxas 12.8 miscompiles for short latents
            return attention.Tile(16, 32, 8, 3)
        if size <= 256:
            return attention.Tile(64, 64 if size <= 128 else 32, 4, 5)
        if size <= 512:
            return attention.Tile(64, 32, 8, 5 if self.shared_bytes > 2**17 else 3)
        return attention.Tile(16, 16, 8, 2)

    def attention_programs(self, kv_heads: int) -> int:
        """For each KV head: enough that a multiprocessor which is done finds another."""
        return blocks(8 * self.multiprocessors, kv_heads) if self.multiprocessors > 1 else 2

    def _lines(self, itemsize: int) -> tuple[tuple[Tile, ...], ...]:
        if self.single:
            return ((SINGLE_TILE,),)
        if itemsize == 4:
            return FLOAT32_TILES
        if self._fitted(_WIDEST, itemsize) == _WIDEST:
            return NARROW_TILES
        return (*NARROW_TILES[:-1], NARROW_TILES[-1][1:])  # before Hopper the widest outgrows the registers as well

    def _fitted(self, tile: Tile, itemsize: int) -> Tile:
        """With no more stages than this GPU's shared memory holds."""
        stage_bytes = (tile.outputs + tile.rows) * tile.inputs * itemsize
        return tile._replace(stages=min(tile.stages, (self.shared_bytes - 1024) // stage_bytes))
