"""Gathers: each rank has written its part of a buffer, and afterwards every rank has the whole.

No float is added across ranks, so the transport has no say in the result. Between two gathers a rank may write only
its own part of a buffer, and only if no rank reads that buffer between the same two gathers.
"""

from collections.abc import Callable
from typing import Protocol, TypeVar

from tprank.batch import Ints
from tprank.parallel.partition import ExpertPartition, Partition
from tprank.parallel.rounding import Rounding

B_contra = TypeVar("B_contra", contravariant=True)
"""The type of the backend's buffers."""


class Collectives(Protocol[B_contra]):
    name: str
    shares_memory: bool  # all ranks have the same buffers, so that `gather_to_first` serves every one

    def gather(self, buffer: B_contra, columns: Partition, rounding: Rounding = None, /) -> None:
        """Each rank wrote its columns. If their only reader has a `rounding`, they may arrive so rounded."""

    def gather_to_first(self, buffer: B_contra, columns: Partition) -> None:
        """Each rank wrote its columns, and only rank 0 will read."""

    def gather_rows(self, buffer: B_contra, ids: Ints, entries: Partition | ExpertPartition) -> None:
        """The rank that owns entry ids[t] wrote row t; or each rank wrote its columns of expert ids[t] there."""

    def barrier(self) -> None:
        """Nothing was written, but every rank has finished reading."""


class Alone:
    """One rank has everything already. `beat` tells its watchdog that it is getting on."""

    name = "none"
    shares_memory = False

    def __init__(self, beat: Callable[[], None] = lambda: None) -> None:
        self._beat = beat

    def barrier(self, *_: object) -> None:
        self._beat()

    gather = gather_to_first = gather_rows = barrier
