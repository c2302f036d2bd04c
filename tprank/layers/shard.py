"""What a layer needs to build and run one rank's part of itself."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tprank.kernels.interface import PANEL, Kernels
from tprank.parallel.partition import Partition
from tprank.settings import Weights
from tprank.weights.memory import Arena

if TYPE_CHECKING:  # importing it loads MPI, which declaring a model doesn't need
    from tprank.parallel.collectives import Collectives


@dataclass(frozen=True)
class Shard:
    rank: int
    ranks: int
    kernels: Kernels
    collectives: "Collectives"
    weights: Weights
    arena: Arena

    def deal(self, total: int, unit: int = PANEL) -> Partition:
        return Partition.deal(total, self.ranks, unit)
