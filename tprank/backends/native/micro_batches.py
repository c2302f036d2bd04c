"""An encoder's step as micro-batches of whole texts, each of which one thread takes through all the layers."""

from collections.abc import Callable

import numpy as np

from tprank.backends.interface import T
from tprank.batch import Ints

ROWS = 96
"""Few enough that their activations stay near the core, and enough to hide the reading of the weights."""

_LEAST_ROWS = 32  # for each thread. With fewer, it is quicker for the threads to divide the weights
_MOST_IMBALANCE = 1.25
_BEAT_SECONDS = 0.5  # between two signs of life: well within the least --stall-timeout


class _NotRecordableError(Exception):
    pass


def cut(starts: Ints, threads: int) -> Ints | None:
    """The bounds of micro-batches, as many for each thread. None if the texts can't keep the threads equally busy."""
    rows = int(starts[-1])
    if rows < _LEAST_ROWS * threads:
        return None
    each = max(1, round(rows / (ROWS * threads)))
    wanted = np.linspace(0, rows, each * threads + 1)
    nearest = starts[np.searchsorted((starts[:-1] + starts[1:]) / 2, wanted)]
    if np.diff(nearest[::each]).max() > _MOST_IMBALANCE * rows / threads:
        return None
    return np.unique(nearest)


class MicroBatcher:
    """For a rank that has a whole model. It records a forward pass without running it, and has C run the recording.

    That holds no GIL, so rank 0 can tokenise and pool meanwhile. `on_progress` is called now and then.
    """

    def __init__(self, on_progress: Callable[[], None]) -> None:
        from tprank.kernels import _native

        self._native, self._on_progress, self._is_recording = _native, on_progress, False

    def run(self, starts: Ints, forward: Callable[[], T]) -> T:
        if (bounds := cut(starts, self._native.threads())) is None:
            return forward()
        try:
            return self._run(bounds, forward)
        except _NotRecordableError:
            return forward()

    def abandon(self) -> None:
        """An operation is about to read, outside the kernels, what the recorded ones have not yet computed."""
        if self._is_recording:
            raise _NotRecordableError

    def _run(self, bounds: Ints, forward: Callable[[], T]) -> T:
        self._native.start_recording(True)
        self._is_recording = True
        try:
            result = forward()
        finally:
            program, self._is_recording = self._native.stop_recording(), False
        if program is None:
            raise _NotRecordableError
        rows, performed = int(bounds[-1]), np.zeros(len(bounds) - 1, np.int32)
        left: int | None = len(performed)
        while left:
            left = self._native.replay_micro_batches(program, rows, bounds, performed, _BEAT_SECONDS)
            if left is None:
                raise _NotRecordableError
            self._on_progress()
        return result
