"""Zeroed memory that the system commits only as it is written."""

import contextlib
import ctypes
import math
import mmap
from typing import Any, cast

import numpy as np

from tprank.errors import StartupError
from tprank.kernels.interface import Stored
from tprank.parallel.limits import address_space_hint

REGION = 256 << 20
ALIGNMENT = 128
HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE = 23


def reserve(size: int, *, huge_pages: bool) -> Stored:
    """An array of `size` bytes. Huge pages stream faster, but are committed 2 MB at a time."""
    try:
        region = mmap.mmap(-1, max(1, size), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        cure = "lower --kv-cache-tokens, or use narrower --weights or more ranks"
        raise StartupError(
            f"can't reserve {size >> 20} MB of memory ({error.strerror}): {cure}{address_space_hint()}"
        ) from error
    with contextlib.suppress(AttributeError, OSError):
        region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(region, np.uint8, count=size)


def commit(part: Stored) -> bool:
    """Back whole pages of what `reserve` gave, without changing a byte. False before Linux 5.14, or without memory."""
    madvise = ctypes.CDLL(None).madvise  # mmap's own would hold the GIL
    return not madvise(ctypes.c_void_p(part.ctypes.data), ctypes.c_size_t(len(part)), _MADV_POPULATE_WRITE)


def release_freed_memory() -> None:
    """Give back to the system what loading has freed, which glibc would keep."""
    with contextlib.suppress(AttributeError):  # other C libraries lack the call
        ctypes.CDLL(None).malloc_trim(0)


class Arena:
    """Weights, end to end on huge pages. Layers are built in the order that they run, so a step is one long read."""

    def __init__(self) -> None:
        self.used = 0
        self._region: Stored = np.empty(0, np.uint8)
        self._last = self._free = 0  # where in it the last array begins, and the next

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Stored:
        size = math.prod(shape) * dtype.itemsize
        if self._free + size > len(self._region):
            self._region, self._free = reserve(max(size, REGION), huge_pages=True), 0
        self._last, self._free = self._free, self._free + size + -size % ALIGNMENT
        self.used += size
        return self._region[self._last : self._last + size].view(dtype).reshape(shape)

    def copy(self, values: Stored) -> Stored:
        array = self.allocate(values.shape, values.dtype)
        array[...] = values
        return array

    def free(self, last: Stored) -> None:
        """Take back the array that was allocated last."""
        _clear(self._region, self._last, self._last + last.nbytes)
        self._free = self._last
        self.used -= last.nbytes


def _clear(region: Stored, start: int, stop: int) -> None:
    """Zero the last bytes that were written of what `reserve` gave. Whole huge pages go back to the system."""
    boundary = min(stop, start + -(region.ctypes.data + start) % HUGE_PAGE)
    region[start:boundary] = 0
    if boundary < stop:
        cast(Any, region.base).obj.madvise(mmap.MADV_DONTNEED, boundary)
