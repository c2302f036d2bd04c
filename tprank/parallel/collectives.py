"""The transports of gathers on the host, and the choice among all transports."""

import logging
import math
import shutil
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import numpy as np
from mpi4py import MPI

from tprank.batch import Floats, Ints
from tprank.parallel.group import Group
from tprank.parallel.interface import Alone, Collectives
from tprank.parallel.partition import Partition

if TYPE_CHECKING:
    import torch

logger = logging.getLogger(__name__)

SHARED_MOUNT = "/dev/shm"
MPI_RESERVE = 8 << 20
"""Bytes of the mount to leave for each rank's own MPI buffers."""

LINE = 32
"""Four-byte items in two cache lines, which processors fetch as a pair."""


class SharedMemory:
    """Buffers lie in one MPI window that all ranks map, so a gather is only a barrier."""

    name = "shared memory"

    def __init__(self, group: Group) -> None:
        from tprank.kernels import _native

        self._group = group
        self._meet = _native.barrier

    def allocate(self, floats: int) -> Floats:
        group = self._group
        counters = group.size * LINE
        size = 4 * (LINE + counters + floats) if group.rank == 0 else 0
        self._window = MPI.Win.Allocate_shared(size, 4, comm=group.world)
        memory = _aligned(np.asarray(self._window.Shared_query(0)[0]).view(np.float32))
        self._counters = memory[:counters].view(np.uint32).reshape(group.size, LINE)
        if group.rank == 0:
            memory.fill(0)  # claims the pages now, while the mount is known to have room
        group.barrier()
        return memory[counters:]

    def barrier(self, *_: object) -> None:
        self._group.beat(self._meet(self._counters, self._group.rank))

    gather = gather_to_first = gather_rows = barrier


class Messages:
    """Every rank has buffers of its own, and parts travel by MPI."""

    name = "mpi"

    def __init__(self, group: Group) -> None:
        self._group = group

    def gather(self, buffer: Floats, columns: Partition) -> None:
        mine = np.ascontiguousarray(buffer[:, columns.of(self._group.rank)])
        parts = np.empty(buffer.size, np.float32)
        self._wait(self._group.world.Iallgatherv(mine, (parts, [len(buffer) * size for size in columns.sizes])))
        self._unpack(parts, buffer, columns)

    def gather_to_first(self, buffer: Floats, columns: Partition) -> None:
        mine = np.ascontiguousarray(buffer[:, columns.of(self._group.rank)])
        if self._group.rank != 0:
            self._wait(self._group.world.Igatherv(mine, None))
            return
        parts = np.empty(buffer.size, np.float32)
        self._wait(self._group.world.Igatherv(mine, (parts, [len(buffer) * size for size in columns.sizes])))
        self._unpack(parts, buffer, columns)

    def gather_rows(self, buffer: Floats, ids: Ints, entries: Partition) -> None:
        owners = entries.owners(ids)
        mine, parts = buffer[owners == self._group.rank], np.empty_like(buffer)
        counts = np.bincount(owners, minlength=self._group.size) * buffer.shape[1]
        self._wait(self._group.world.Iallgatherv(mine, (parts, counts.tolist())))
        buffer[np.argsort(owners, kind="stable")] = parts

    def barrier(self) -> None:
        self._wait(self._group.world.Ibarrier())

    def _wait(self, request: MPI.Request) -> None:
        self._group.wait_seconds += self._group.wait(request)

    def _unpack(self, parts: Floats, buffer: Floats, columns: Partition) -> None:
        """MPI delivers one rank's block after another; put them side by side."""
        rows = len(buffer)
        for rank in range(self._group.size):
            part = columns.of(rank)
            buffer[:, part] = parts[rows * part.start : rows * part.stop].reshape(rows, part.stop - part.start)


def connect(
    group: Group,
    shapes: Sequence[tuple[int, int]],
    *,
    native: bool,
    like: "torch.Tensor | None" = None,
    shares_gpu: bool = False,
) -> tuple[Collectives[Any], list[Any]]:
    """The best transport for these ranks, and a gathered buffer of each shape. All ranks call it together.

    `native` says that all of them have the C extension, whose barrier shared memory needs. Buffers are NumPy arrays,
    or tensors of the type and device of `like`.
    """
    sizes = [-(-math.prod(shape) // LINE) * LINE for shape in shapes]
    on_host = like is None or like.is_cpu
    collectives: Collectives[Any]
    memory: Any = None
    if group.size == 1:
        collectives = Alone(group.beat)
    elif group.collectives == "auto" and on_host and native and _can_share(group, 4 * sum(sizes)):
        collectives = shared = SharedMemory(group)
        memory = shared.allocate(sum(sizes))
        if like is not None:
            from torch import from_numpy

            memory = from_numpy(memory)
    elif like is None:
        collectives = Messages(group)
    else:
        from tprank.parallel.tensors import Distributed, Staged

        collectives = Staged(group) if group.collectives == "mpi" or shares_gpu else Distributed(group, like.device)
    if memory is None:
        memory = _aligned(np.zeros(sum(sizes) + LINE, np.float32)) if like is None else like.new_zeros(sum(sizes))
    starts = accumulate(sizes, initial=0)
    return collectives, [
        memory[start : start + math.prod(shape)].reshape(shape) for start, shape in zip(starts, shapes, strict=False)
    ]


def _can_share(group: Group, size: int) -> bool:
    group.barrier()  # the split spins until every rank is there
    host = group.world.Split_type(MPI.COMM_TYPE_SHARED)
    together = host.Get_size() == group.size
    host.Free()
    if not together:
        return False
    # A window larger than its mount is created without complaint, and ends in a bus error when it is written.
    free, needed = min(group.exchange(_free_shared_bytes())), size + group.size * MPI_RESERVE
    if free < needed and group.rank == 0:
        logger.warning(
            "%s has %d MB free but the ranks need %d MB, so they gather through MPI, which is slower; "
            "enlarge it (docker run --shm-size)",
            *(SHARED_MOUNT, free >> 20, needed >> 20),
        )
    return bool(free >= needed)


def _free_shared_bytes() -> int:
    try:
        return shutil.disk_usage(SHARED_MOUNT).free
    except OSError:
        return 0


def _aligned(memory: Floats) -> Floats:
    return memory[-(memory.ctypes.data // 4) % LINE :]
