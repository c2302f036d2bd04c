import numpy as np
from numpy.typing import NDArray

from tprank.kernels.interface import Kernels

def instruction_sets() -> dict[str, Kernels]:
    """The kernels of each instruction set that this processor runs, fastest first."""

def set_threads(threads: int, /) -> None:
    """Size the process's thread pool; the calling thread counts."""

def barrier(counters: NDArray[np.uint32], rank: int, /) -> float:
    """Count one arrival in `counters[rank, 0]` and wait for every other row's. Returns the seconds waited."""
