"""Which rank owns which outputs of a layer."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tprank.batch import Indices, Ints
from tprank.kernels.interface import PANEL


@dataclass(frozen=True)
class Partition:
    """Rank r owns bounds[r]:bounds[r + 1], which may be nothing."""

    bounds: tuple[int, ...]

    @classmethod
    def even(cls, total: int, ranks: int, unit: int = PANEL) -> "Partition":
        """Deal `total` items out in whole units, as evenly as they go. Only the last unit may be short."""
        share, extra = divmod(-(-total // unit), ranks)
        return cls(tuple(min(total, (rank * share + min(rank, extra)) * unit) for rank in range(ranks + 1)))

    def of(self, rank: int) -> slice:
        return slice(self.bounds[rank], self.bounds[rank + 1])

    def owners(self, items: Ints) -> Indices:
        return np.searchsorted(self.bounds[1:], items, side="right")

    @property
    def sizes(self) -> list[int]:
        return [stop - start for start, stop in pairwise(self.bounds)]


@dataclass(frozen=True)
class HeadShare:
    """A rank's query heads, and the KV heads that they read. Two ranks may hold the same KV head."""

    heads: range
    kv_heads: range
    group: int  # query heads to a KV head

    @classmethod
    def of(cls, heads: int, kv_heads: int, rank: int, ranks: int) -> "HeadShare":
        mine = range(heads)[Partition.even(heads, ranks, unit=1).of(rank)]
        group = heads // kv_heads
        return cls(mine, range(mine.start // group, -(-mine.stop // group)), group)
