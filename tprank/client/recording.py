"""A recording's features, in flat memory.

They are scaled by the loudest value in all of the recording, so it is decoded twice, unless it is short enough to keep.
The first pass also finds any damage before the model has spent time on it.
"""

import contextlib
import threading
from collections.abc import Generator, Iterator

import numpy as np

from tprank.batch import Floats
from tprank.client import mel
from tprank.client.audio import Audio, refusal, samples_of
from tprank.protocol import limits
from tprank.protocol.audio import FRAMES_A_SECOND, HOP, RATE

_KEPT_FRAMES = 120 * FRAMES_A_SECOND
_LOUDEST = 1e6  # floats should reach 1, and some programs scale them as 16-bit integers


class Recording:
    """Call `scan`, and then `window` at frames that never fall. Another thread may `close` it at any time."""

    def __init__(self, audio: Audio, mels: int, window_frames: int) -> None:
        self.window_frames = window_frames
        self.samples = 0
        self._audio, self._mels = audio, mels
        self._peak = -np.inf
        self._blocks = self._decode()
        self._held, self._first_held = np.empty((0, mels), np.float32), 0
        self._lock, self._is_closed = threading.Lock(), False

    @property
    def frames(self) -> int:
        return self.samples // HOP

    @property
    def seconds(self) -> float:
        return self.samples / RATE

    @property
    def silence(self) -> float:
        """The feature of digital silence."""
        return mel.scaled(np.full(1, mel.SILENCE, np.float32), self._peak).item()

    def scan(self) -> None:
        kept: list[Floats] = []
        for number, block in enumerate(self._until_closed()):
            self._peak = float(block.max(initial=self._peak))
            if number * mel.BLOCK_FRAMES <= _KEPT_FRAMES:
                kept.append(block)
        if sum(map(len, kept)) >= self.frames:
            self._held = np.concatenate([self._held, *kept])
        else:
            self._blocks = self._decode(expected=self.samples)

    def window(self, frame: int) -> Floats:
        """The features from this frame on. As in transformers, those past the end of a long recording are 0."""
        blocks = self._until_closed()
        while True:
            passed = min(len(self._held), frame - self._first_held)
            self._held, self._first_held = self._held[passed:], self._first_held + passed
            if len(self._held) >= self.window_frames or (block := next(blocks, None)) is None:
                break
            self._held = np.concatenate([self._held, block])
        features = mel.scaled(self._held[: self.window_frames], self._peak)
        return np.pad(features, [(0, self.window_frames - len(features)), (0, 0)])

    def close(self) -> None:
        self._is_closed = True
        with self._lock:
            self._blocks.close()

    def _until_closed(self) -> Iterator[Floats]:
        while not self._is_closed:
            with self._lock:
                block = next(self._blocks, None)
            if block is None:
                return
            yield block

    def _decode(self, expected: int | None = None) -> Generator[Floats, None, None]:
        with contextlib.closing(samples_of(self._audio)) as pieces:
            yield from mel.log_mel(self._checked(pieces, expected), self._mels)

    def _checked(self, pieces: Iterator[Floats], expected: int | None) -> Iterator[Floats]:
        """The samples, and after those of a short recording as many zeros as fill a window."""
        count = 0
        for piece in pieces:
            count += len(piece)
            if count > limits.AUDIO_SECONDS * RATE:
                raise refusal(
                    f"the recording is longer than the limit of {limits.AUDIO_SECONDS / 3600:g} hours; split it"
                )
            if not np.abs(piece).max(initial=0) <= _LOUDEST:
                raise refusal("the recording has samples that are not finite, or are far outside -1 to 1")
            yield piece
        if not count:
            raise refusal("the recording is empty: it has no samples")
        if expected not in (None, count):
            raise refusal("the recording has changed while it was being transcribed")
        self.samples = count
        yield np.zeros(max(0, self.window_frames * HOP - count), np.float32)
