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
    from av.container import InputContainer

Audio = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | tuple[Any, int]
Samples = Generator[Floats, None, None]

_FORMATS = "wav,w64,mp3,mov,flac,ogg,matroska,aac,aiff,asf,amr,au,avi,caf"
"""FFmpeg's readers that may see a file. Its others include playlists, which would open the files that they name."""

_PIECE = 2**15  # samples
_RATES = range(1000, 768_001)
_MOST_CHANNELS = 8
_SLACK_SECONDS = 0.25  # by which a codec's padding can make a stated length differ
_OGG_PAGE_BYTES = 65307
_OPEN_LENGTHS = 0x7FFFF000  # from here on, a WAV header's length is a placeholder, of a writer that couldn't seek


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
    mono = (piece if piece.ndim == 1 else piece.mean(axis=1) for piece in pieces)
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
    samples: Floats = frame.to_ndarray().mean(axis=0, dtype=np.float32)
    return samples


def _of_file(audio: Any) -> Samples:
    require_decoder()
    import av

    is_path = isinstance(audio, str | os.PathLike)
    name, count = os.fsdecode(audio) if is_path else "the file", 0
    try:
        with contextlib.ExitStack() as stack:
            file = stack.enter_context(Path(audio).expanduser().open("rb")) if is_path else audio
            file = io.BytesIO(file) if isinstance(file, bytes | bytearray | memoryview) else file
            is_cut = _ends_early(file)
            container = stack.enter_context(_open(file, name))
            stated = _stated_seconds(container)
            for samples in () if is_cut else _resampled(container.decode(audio=0)):
                count += len(samples)
                yield samples
    except av.FFmpegError as error:
        raise refusal(f"{name} is damaged or cut short after {count / RATE:.0f} s: {error.strerror}") from None
    except (OSError, ValueError) as error:
        raise refusal(f"{name} can't be read: {getattr(error, 'strerror', None) or error}") from None
    if is_cut:
        raise refusal(f"{name} is cut short: it ends in the middle of its audio")
    if count / RATE < stated - _SLACK_SECONDS:
        raise refusal(
            f"{name} is damaged or cut short: it has {count / RATE:.1f} s of the {stated:.1f} s that it states"
        )


def _open(file: BinaryIO, name: str) -> "InputContainer":
    import av

    try:
        container = av.open(file, "r", container_options={"format_whitelist": _FORMATS}, metadata_errors="ignore")
    except av.FFmpegError:
        raise refusal(
            f"{name} is damaged, or is no audio file; tprank reads WAV, MP3, M4A, FLAC, OGG and WebM"
        ) from None
    streams = container.streams.audio
    if not streams or streams[0].codec_context is None:
        container.close()
        raise refusal(f"{name} has audio in a codec that PyAV lacks" if streams else f"{name} has no audio track")
    return container


def _stated_seconds(container: "InputContainer") -> float:
    """The length in the file's header, or 0. Of other formats, and of a bare MP3, FFmpeg only estimates it."""
    stream, kind = container.streams.audio[0], container.format.name.partition(",")[0]
    is_stated = kind in ("flac", "mov", "aiff") or (kind == "mp3" and stream.start_time)  # its header gives a delay
    return float(stream.duration * stream.time_base) if is_stated and stream.duration and stream.time_base else 0.0


def _ends_early(file: BinaryIO) -> bool:
    """Whether a WAV or OGG file lacks its end, which FFmpeg passes over in silence."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(8)
    if not isinstance(head, bytes):
        raise ValueError("open it in binary mode")
    file.seek(max(0, size - _OGG_PAGE_BYTES))
    page = file.read().rpartition(b"OggS\0")[2] if head.startswith(b"OggS") else b""
    file.seek(0)
    if head.startswith(b"RIFF"):
        return size < int.from_bytes(head[4:], "little") < _OPEN_LENGTHS
    # A page's header ends with the number of its pieces, and then their lengths.
    return head.startswith(b"OggS") and (len(page) < 22 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]]))
