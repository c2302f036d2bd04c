"""An audio file's frames, by PyAV. FFmpeg plays what it can of a broken file, so this also checks that none is lost."""

import io
import os
import re
from collections.abc import Generator, Iterator
from typing import BinaryIO

import av
from av.container import InputContainer

_OPTIONS = {
    # FFmpeg's other readers include those of playlists, which would open the files that they name.
    "format_whitelist": "wav,w64,mp3,mov,flac,ogg,matroska,aac,aiff,asf,amr,au,avi,caf",
    "max_size": str(2**17),  # of a WAV file's packets, each of which takes a turn in Python
}

_SLACK_SECONDS = 0.25  # by which a codec's padding can make a stated length differ
_OGG_PAGE_BYTES = 65307
_OPEN_LENGTHS = 0x7FFFF000  # from here on, a WAV header's length is the placeholder of a writer that couldn't seek
_XING = re.compile(rb"\xff.{12,37}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", re.DOTALL)  # an MP3's size in bytes
_SLACK_BYTES = 256
_TAGS = (b"ID3", b"TAG", b"APETAGEX")


class Unreadable(Exception):
    """Its text follows the file's name."""


def frames_of(file: BinaryIO) -> Generator[av.AudioFrame, None, None]:
    """The frames of the first audio track."""
    if isinstance(file, io.TextIOBase):
        raise Unreadable("is open as text; open it with 'rb'")
    if _ends_early(file):
        raise Unreadable("is cut short: it ends in the middle of its audio")
    file.seek(0)
    try:
        container = av.open(file, "r", container_options=dict(_OPTIONS), metadata_errors="ignore")
    except av.FFmpegError:
        raise Unreadable("is damaged, or is no audio file; tprank reads WAV, MP3, M4A, FLAC, OGG and WebM") from None
    with container:
        if not container.streams.audio:
            raise Unreadable("has no audio track")
        if container.streams.audio[0].codec_context is None:
            raise Unreadable("has audio in a codec that PyAV lacks")
        kind, seconds = container.format.name.partition(",")[0], 0.0
        stated = _stated_seconds(container, kind)
        try:
            for frame in _mp3_frames(container) if kind == "mp3" else container.decode(audio=0):
                if kind in ("mov", "matroska"):  # a call's or a screen's recording may have gaps
                    seconds = max(seconds, frame.time or 0)
                seconds += frame.samples / frame.sample_rate
                yield frame
        except av.FFmpegError as error:
            raise Unreadable(f"is damaged or cut short at {seconds:.1f} s: {error.strerror}") from None
    if seconds < stated - _SLACK_SECONDS:
        raise Unreadable(f"is damaged or cut short: it has {seconds:.1f} s of the {stated:.1f} s that it states")


def _mp3_frames(container: InputContainer) -> Iterator[av.AudioFrame]:
    """An MP3 file may have anything after its audio, and tags within it where two files were joined."""
    damage = None
    for packet in container.demux(audio=0):
        try:
            frames = packet.decode()
        except av.InvalidDataError as error:
            damage = damage if bytes(packet).startswith(_TAGS) else error
            continue
        if damage and frames:
            raise damage
        yield from (frame for frame in frames if isinstance(frame, av.AudioFrame))


def _stated_seconds(container: InputContainer, kind: str) -> float:
    """The length that the file itself gives, or 0. That of other formats may be FFmpeg's estimate."""
    stream = container.streams.audio[0]
    if kind == "matroska" and len(container.streams) == 1:
        return (container.duration or 0) / av.time_base
    is_stated = kind in ("flac", "mov", "ogg", "aiff")
    return float(stream.duration * stream.time_base) if is_stated and stream.duration and stream.time_base else 0.0


def _ends_early(file: BinaryIO) -> bool:
    """Whether a WAV, OGG or MP3 file lacks its end. FFmpeg may take their length from what is there."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(10)
    if head.startswith(b"RIFF"):
        return size < int.from_bytes(head[4:8], "little") < _OPEN_LENGTHS
    if not head.startswith(b"OggS"):
        tags = 10 + sum(byte << 7 * place for place, byte in enumerate(head[:5:-1])) if head.startswith(b"ID3") else 0
        file.seek(tags)
        stated = int.from_bytes(found[1], "big") if (found := _XING.match(file.read(64))) else 0
        return stated > size - tags + _SLACK_BYTES and abs(stated - size) > _SLACK_BYTES  # some encoders count the tags
    file.seek(max(0, size - _OGG_PAGE_BYTES))
    page = file.read().rpartition(b"OggS\0")[2]  # the rest of its header ends with a count of pieces, and their lengths
    return len(page) < 22 or len(page) < 22 + page[21] + sum(page[22 : 22 + page[21]])
