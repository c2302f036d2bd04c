"""What a layer needs to build and run one rank's part of itself."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from tprank.backends.interface import Array, Backend
from tprank.batch import Capacity
from tprank.kernels.interface import PANEL
from tprank.parallel.interface import Collectives
from tprank.parallel.partition import Partition
from tprank.settings import Weights


@dataclass(frozen=True)
class ParallelContext:
    rank: int
    ranks: int
    backend: Backend
    collectives: Collectives
    weights: Weights
    capacity: Capacity  # but for its kv_blocks, which follow from the memory that the weights leave
    on_layer: Callable[[], None] = lambda: None  # to be called as each block is loaded
    _constants: dict[Hashable, Array] = field(default_factory=dict)

    def partition(self, total: int, unit: int = PANEL) -> Partition:
        return Partition.partition(total, self.ranks, unit)

    def constant(self, key: Hashable, make: Callable[[], Array]) -> Array:
        """One array for all the layers that ask with the same key."""
        if key not in self._constants:
            self._constants[key] = make()
        return self._constants[key]
