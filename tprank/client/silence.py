"""Where a recording is silent, and where it can be cut.

Whisper invents text for silence, and its own estimate of that misses much. Speech rises and falls several times a
second, while hiss, hum and digital silence are steady at any loudness. So whatever is steady counts as silence.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tprank.batch import Floats

_STEP = 10  # frames
_BANDS = 8
_LONGEST_SOUND = 20  # steps: a rise that lasts longer is a change of the background
_LEAST_RISE = 5 / 40  # 5 dB, in the features' units
_INAUDIBLE = -1.1  # the last bit of 16-bit samples


def sounding(features: Floats) -> NDArray[np.intp]:
    """The frames, to a tenth of a second, at which some band of these features stands out from its surroundings."""
    levels = _levels(features)
    if not len(levels):
        return np.empty(0, np.intp)
    reach = min(_LONGEST_SOUND, len(levels))
    floors = sliding_window_view(levels, reach, axis=0).min(axis=-1)
    edged = np.pad(floors, [(reach - 1, reach - 1), (0, 0)], "edge")
    background = sliding_window_view(edged, reach, axis=0).max(axis=-1)
    return _STEP * (np.flatnonzero((levels - background > _LEAST_RISE).any(axis=1)) + 1)


def _levels(features: Floats) -> Floats:
    """[steps - 1, bands]: the median over each two steps, which a click doesn't move."""
    bands = np.stack([band.mean(axis=1) for band in np.array_split(features, _BANDS, axis=1)], axis=1)
    if len(bands) < 2 * _STEP:
        return bands[:0]
    medians = np.sort(sliding_window_view(bands, 2 * _STEP, axis=0)[::_STEP])[..., _STEP]
    levels: Floats = np.maximum(medians, _INAUDIBLE)
    return levels


def quietest(features: Floats) -> int:
    """The frame in the middle of the quietest 0.4 s: the last of those that are within 2 dB of it."""
    loudness = sliding_window_view(_levels(features).mean(axis=1), 3).max(axis=-1)
    return _STEP * (int(np.flatnonzero(loudness <= loudness.min() + 2 / 40)[-1]) + 2)
