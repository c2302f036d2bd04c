"""Whisper's log-mel spectrogram, computed as the samples come.

It uses no BLAS, whose sums depend on the processor, and whose threads would take cores from the ranks of this host.
"""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tprank.batch import Floats
from tprank.protocol.audio import FFT_SIZE, HOP, RATE

BLOCK_FRAMES = 500

_MARGIN = FFT_SIZE // 2
SILENCE = -10
"""The least value of `log_mel`."""

_DECADES = 8  # below a recording's loudest value, at which its features are cut off
_FULL_SCALE = 3.5  # more than samples from -1 to 1 can give
_LOUD_SPEECH = 1.5
_TAPER = np.hanning(FFT_SIZE + 1)[:-1].astype(np.float32)


def log_mel(pieces: Iterable[Floats], mels: int) -> Iterator[Floats]:
    """Blocks [frames, mels] of log10 of the power. Every HOP-th sample is a frame's centre; the ends are mirrored."""
    span, held, count, is_mirrored = (BLOCK_FRAMES - 1) * HOP + FFT_SIZE, list[Floats](), 0, False
    for piece in pieces:
        held.append(piece)
        if (count := count + len(piece)) >= span + HOP:
            samples = np.concatenate(held)
            samples, is_mirrored = samples if is_mirrored else np.pad(samples, (_MARGIN, 0), "reflect"), True
            while len(samples) >= span + HOP:
                yield _block(samples[:span], mels)
                samples = samples[BLOCK_FRAMES * HOP :]
            held, count = [samples], len(samples)
    rest = np.pad(np.concatenate(held), (0 if is_mirrored else _MARGIN, _MARGIN), "reflect")
    yield _block(rest, mels)[:-1]


def scaled(logs: Floats, peak: float) -> Floats:
    """The model's features, given the largest value in all of the recording.

    Some programs scale floats as 16-bit integers. Whisper hears nothing in those, so they are turned down.
    """
    excess = np.float32(peak - _LOUD_SPEECH if peak > _FULL_SCALE else 0)
    features: Floats = (np.subtract(np.maximum(logs, np.float32(peak) - _DECADES), excess) + 4) / 4
    return features


def _block(samples: Floats, mels: int) -> Floats:
    spectrum = np.fft.rfft(sliding_window_view(samples, FFT_SIZE)[::HOP] * _TAPER)
    power = np.ascontiguousarray((np.square(spectrum.real) + np.square(spectrum.imag)).T)
    sums = np.zeros((mels, len(spectrum)), np.float32)
    for first, bins, weights in _filters(mels):
        sums[first:] += power[bins] * weights
    # The last bit of NumPy's float32 logarithm depends on the processor.
    return np.log10(np.maximum(sums, 10.0**SILENCE), dtype=np.float64).T.astype(np.float32, order="C")


@cache
def _filters(mels: int) -> list[tuple[int, NDArray[np.intp], Floats]]:
    """Slaney's triangular filters, as every filter's first bin and its weight, then every second, and so on.

    Higher filters are wider, so each entry begins with the first filter that still has a bin.
    """
    decade = 27 * np.log(10) / np.log(6.4)  # the scale is linear up to 15, which is 1 kHz
    steps = np.linspace(0, 15 + decade * np.log10(RATE / 2000), mels + 2)
    edges = np.where(steps < 15, steps * 200 / 3, 1000 * 10 ** ((steps - 15) / decade))[:, None]
    low, centre, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(FFT_SIZE, 1 / RATE)
    weights = np.minimum((hertz - low) / (centre - low), (high - hertz) / (high - centre)).clip(0) * 2 / (high - low)
    starts, widths = (weights > 0).argmax(axis=1), (weights > 0).sum(axis=1)
    taps = []
    for tap in range(widths.max()):
        first = int((widths > tap).argmax())
        bins = np.minimum(starts[first:] + tap, len(hertz) - 1)
        own = weights[np.arange(first, mels), bins] * (widths[first:] > tap)
        taps.append((first, bins, own[:, None].astype(np.float32)))
    return taps
