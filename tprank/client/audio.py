"""Recordings as mono samples at 16 kHz, a piece at a time. PyAV decodes and resamples them."""

import contextlib
import io
import numbers
import os
from collections.abc import Generator, Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from tprank.batch import Floats
from tprank.errors import InvalidRequest
from tprank.protocol.audio import RATE

if TYPE_CHECKING:
    from av import AudioFrame

Audio = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | tuple[Any, int]
Samples = Generator[Floats, None, None]

_PIECE = 2**15  # samples
_RATES = range(1000, 768_001)
_MOST_CHANNELS = 8
_OPPOSED = 2  # how much louder than their sum two channels' difference is, if one is inverted. Unrelated ones give 1


def require_decoder() -> None:
    try:
        import av  # noqa: F401
    except ImportError:
        raise refusal("decoding audio needs PyAV: pip install 'tprank[audio]'") from None


def refusal(message: str) -> InvalidRequest:
    return InvalidRequest(message, "audio")


def samples_of(audio: Audio) -> Samples:
    """A recording from its start. Raises InvalidRequest, at its end if that is where the fault shows."""
    if isinstance(audio, tuple) and len(audio) == 2:
        return _of_array(*audio)
    if isinstance(audio, str | os.PathLike | bytes | bytearray | memoryview) or hasattr(audio, "seek"):
        return _of_file(audio)
    raise refusal(
        f"give a path, a file's bytes, a binary file or (array, rate), not a value of type {type(audio).__name__}"
    )


def _of_array(given: Any, rate: Any) -> Samples:
    if not (isinstance(rate, numbers.Integral) and int(rate) in _RATES):
        raise refusal(f"in (array, rate), the rate should be a whole number from {_RATES[0]:,} to {_RATES[-1]:,}")
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise refusal(f"the samples are not an array: {error}") from None
    if not (array.dtype.kind == "f" or array.dtype in (np.int16, np.int32)):
        raise refusal(f"the samples should be floats from -1 to 1, or int16 or int32, not {array.dtype}")
    if array.ndim == 2 and array.shape[0] < array.shape[1]:
        array = array.T
    if array.ndim not in (1, 2) or (array.ndim == 2 and not 0 < array.shape[1] <= _MOST_CHANNELS):
        raise refusal(f"the array should have samples, in up to {_MOST_CHANNELS} channels, not the shape {array.shape}")
    scale = np.float32(1 if array.dtype.kind == "f" else -1 / np.iinfo(array.dtype).min)
    pieces = (array[start : start + _PIECE].astype(np.float32) * scale for start in range(0, len(array), _PIECE))
    mono = (piece if piece.ndim == 1 else _mixed(piece.T) for piece in pieces)
    if rate == RATE:
        yield from mono
    else:
        require_decoder()
        yield from _resampled(_as_frame(piece, int(rate)) for piece in mono)


def _as_frame(samples: Floats, rate: int) -> "AudioFrame":
    import av

    frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
    frame.sample_rate = rate
    return frame


def _resampled(frames: "Iterator[AudioFrame]") -> Iterator[Floats]:
    """Files that were joined end to end may change their rate or their channels on the way."""
    import av

    for _, alike in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("fltp", rate=RATE, frame_size=_PIECE)
        for frame in alike:
            frame.pts = None
            yield from map(_mono, resampler.resample(frame))
        yield from map(_mono, resampler.resample(None))


def _mono(frame: "AudioFrame") -> Floats:
    return _mixed(np.asarray(frame.to_ndarray(), np.float32))


def _mixed(channels: Floats) -> Floats:
    """The mean of [channels, samples]. A miswired cable inverts one of two, and their mean would then be silence."""
    mean: Floats = channels.mean(axis=0)
    if len(channels) != 2:
        return mean
    side: Floats = (channels[0] - channels[1]) / 2
    return side if np.abs(side).sum(dtype=float) > _OPPOSED * np.abs(mean).sum(dtype=float) else mean


def _of_file(audio: Any) -> Samples:
    require_decoder()
    from tprank.client.audio_file import Unreadable, frames_of

    is_path = isinstance(audio, str | os.PathLike)
    name = os.fsdecode(audio) if is_path else "the file"
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(Path(audio).expanduser().open("rb")) if is_path else audio
            file = io.BytesIO(file) if isinstance(file, bytes | bytearray | memoryview) else file
            yield from _resampled(stack.enter_context(contextlib.closing(frames_of(file))))
    except Unreadable as error:
        raise refusal(f"{name} {error}") from None
    except (OSError, ValueError) as error:
        raise refusal(f"{name} can't be read: {getattr(error, 'strerror', None) or error}") from None
