"""A step that is recorded once and replayed in C, as a CUDA graph is on a GPU."""

import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from tprank.backends.interface import S, Staged, T
from tprank.batch import Batch

if TYPE_CHECKING:
    from tprank.kernels._native import Program

MOST_RECORDINGS = 32

MOST_HELD_BYTES = 2**19
"""Of a recording's batch, and of its temporary buffers. A step with more is long enough to do without one."""


@dataclass
class _Recording:
    batch: Batch  # its own copy, whose arrays the kernels read
    staged: list[tuple[Staged, Callable[[], Staged]]] = field(default_factory=list)  # each with what makes it anew
    held_bytes: int = 0
    program: "Program | None" = None
    result: Any = None


class Recorder:
    """Records a step's kernel calls and barriers once for each shape of batch, and replays them without the GIL.

    A CPU pays for every row, so shapes are exact and not padded. `on_progress` gets the seconds waited at barriers,
    every few milliseconds. Only ranks that gather by the native barrier can use a recorder.
    """

    def __init__(self, on_progress: Callable[[float], None]) -> None:
        from tprank.kernels import _native

        self.replays, self.seconds = 0, 0.0
        self._native, self._on_progress = _native, on_progress
        self._recordings: OrderedDict[Hashable, _Recording] = OrderedDict()  # least recently used first
        self._current: _Recording | None = None

    def run(self, key: Hashable, batch: Batch, step: Callable[[Batch], T], on_overflow: Callable[[], None]) -> T:
        key = key, *[array.shape for array in batch.arrays]
        if recording := self._recordings.get(key):
            self._recordings.move_to_end(key)
            self._replay(recording, batch, on_overflow)
        elif sum(array.nbytes for array in batch.arrays) > MOST_HELD_BYTES:
            return step(batch)
        else:
            recording = self._record(batch, step)
            if recording.program is not None:
                self._recordings[key] = recording
            if len(self._recordings) > MOST_RECORDINGS:
                self._recordings.popitem(last=False)
        result: T = recording.result
        return result

    def stage(self, make: Callable[[], S]) -> S:
        value = make()
        if self._current:
            self._current.staged.append((value, make))
        return value

    def hold(self, size: int) -> None:
        """Count the bytes of a buffer that the step has allocated."""
        if self._current:
            self._current.held_bytes += size
            if self._current.held_bytes > MOST_HELD_BYTES:
                self.abandon()

    def abandon(self) -> None:
        """Drop the recording under way. The step itself goes on."""
        self._native.stop_recording()

    def _record(self, batch: Batch, step: Callable[[Batch], Any]) -> _Recording:
        recording = self._current = _Recording(Batch(*(array.copy() for array in batch.arrays)))
        self._native.start_recording()
        try:
            recording.result = step(recording.batch)
        finally:
            recording.program, self._current = self._native.stop_recording(), None
        return recording

    def _replay(self, recording: _Recording, batch: Batch, on_overflow: Callable[[], None]) -> None:
        assert recording.program is not None
        _overwrite(recording.batch, batch)
        for value, make in recording.staged:
            _overwrite(value, make())
        start = time.perf_counter()
        left: int | None = 0
        while left is not None:
            left, waited, overflowed = self._native.replay(recording.program, left)
            self._on_progress(waited)
            if overflowed:
                on_overflow()
        self.replays += 1
        self.seconds += time.perf_counter() - start


def _overwrite(old: Staged, new: Staged) -> None:
    olds, news = ([each] if isinstance(each, np.ndarray) else each.arrays for each in (old, new))
    for array, values in zip(olds, news, strict=True):
        if array.size and array is not values:
            array[...] = values
