import numpy as np
from numpy.typing import NDArray

from tprank.kernels.interface import Kernels

def instruction_sets() -> dict[str, Kernels]:
    """The kernels of each instruction set that this processor runs, fastest first."""

def set_threads(threads: int, /) -> None:
    """Size the process's thread pool; the calling thread counts."""

def threads() -> int: ...
def barrier(counters: NDArray[np.uint32], rank: int, /) -> float:
    """Count one arrival in `counters[rank, 0]` and wait for every other row's. Returns the seconds waited."""

class Program:
    """Recorded calls, with the arrays that they were given."""

def start_recording(is_dry: bool = False, /) -> None:
    """From now on, keep this thread's barriers and calls of a forward's kernels. Unless it is dry, they run too."""

def stop_recording() -> Program | None:
    """The calls that were kept. None if there was no recording, or a call of a kernel that no layer uses ended it."""

def replay(program: Program, first: int, /) -> tuple[int | None, float, bool]:
    """Run a program's calls from the `first` on, for some tens of milliseconds. No other thread may call a kernel.

    Returns the next call if any is left, the seconds waited at barriers, and whether a float16 cache overflowed.
    """

def replay_micro_batches(
    program: Program, rows: int, bounds: NDArray[np.int32], performed: NDArray[np.int32], seconds: float, /
) -> int | None:
    """Run a program on the rows between each two bounds, with one thread for each. No other thread may call a kernel.

    Each micro-batch goes on from its count of `performed` calls, for about so many seconds. Returns how many are
    unfinished. Returns None, and runs nothing, unless each call treats so many rows one by one, or attends.
    """
