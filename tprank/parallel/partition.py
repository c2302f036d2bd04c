"""Which rank owns which outputs of a layer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, pairwise

import numpy as np

from tprank.batch import Indices, Ints
from tprank.kernels.interface import PANEL


def apportion(count: int, shares: Sequence[float]) -> list[int]:
    """Deal `count` items so that the largest load over its share is least. Among equals, the first get the spare."""
    total, takers = sum(shares), [index for index, share in enumerate(shares) if share]
    counts = [max(0, int(count * share / total) - 1) for share in shares]
    for _ in range(count - sum(counts)):
        counts[min(takers, key=lambda index: (counts[index] + 1) / shares[index])] += 1
    return counts


@dataclass(frozen=True)
class Partition:
    """Rank r owns bounds[r]:bounds[r + 1], which may be nothing."""

    bounds: tuple[int, ...]

    @classmethod
    def even(cls, total: int, ranks: int, unit: int = PANEL) -> "Partition":
        return cls.by_shares(total, (1.0,) * ranks, unit)

    @staticmethod
    @cache
    def by_shares(total: int, shares: tuple[float, ...], unit: int = PANEL) -> "Partition":
        """Deal `total` items out in whole units. Only the last unit may be short."""
        units = accumulate(apportion(-(-total // unit), shares), initial=0)
        return Partition(tuple(min(total, count * unit) for count in units))

    def of(self, rank: int) -> slice:
        return slice(self.bounds[rank], self.bounds[rank + 1])

    def owners(self, items: Ints) -> Indices:
        return np.searchsorted(self.bounds[1:], items, side="right")

    def merged(self, firsts: Sequence[int]) -> "Partition":
        """Among groups of consecutive ranks, which begin with these."""
        return Partition((*(self.bounds[rank] for rank in firsts), self.bounds[-1]))

    @property
    def sizes(self) -> list[int]:
        return [stop - start for start, stop in pairwise(self.bounds)]


@dataclass(frozen=True, eq=False)
class ExpertPartition:
    """A partition for each expert, of the same outputs."""

    experts: tuple[Partition, ...]

    @staticmethod
    @cache
    def staggered(count: int, total: int, shares: tuple[float, ...], unit: int) -> "ExpertPartition":
        """Each expert's spare units go to the ranks that have had fewest of the earlier experts'."""
        units = -(-total // unit)
        dealt = np.diff([apportion(expert * units, shares) for expert in range(count + 1)], axis=0)
        stops = np.minimum(total, unit * dealt.cumsum(axis=1)).tolist()
        return ExpertPartition(tuple(Partition((0, *own)) for own in stops))

    def owners(self, chosen: Ints) -> Indices:
        """[visits, pieces]: who owns each of the equal pieces of a visit's outputs."""
        return self._owners[chosen]

    @cached_property
    def _owners(self) -> Indices:
        piece = math.gcd(*(bound for expert in self.experts for bound in expert.bounds))
        firsts = np.arange(0, self.experts[0].bounds[-1], piece, dtype=np.int32)
        return np.stack([expert.owners(firsts) for expert in self.experts], dtype=np.intp)

    def merged(self, firsts: Sequence[int]) -> "ExpertPartition":
        return _merged(self, tuple(firsts))


@cache
def _merged(partition: ExpertPartition, firsts: tuple[int, ...]) -> ExpertPartition:
    return ExpertPartition(tuple(expert.merged(firsts) for expert in partition.experts))


@dataclass(frozen=True)
class HeadShare:
    """A rank's query heads, and the KV heads that they read. Two ranks may hold the same KV head."""

    heads: range
    kv_heads: range
    group: int  # query heads to a KV head

    @classmethod
    def of(cls, heads: int, kv_heads: int, rank: int, shares: tuple[float, ...]) -> "HeadShare":
        mine = range(heads)[Partition.by_shares(heads, shares, unit=1).of(rank)]
        group = heads // kv_heads
        return cls(mine, range(mine.start // group, -(-mine.stop // group) if mine else mine.start // group), group)
