"""Activations on the wire, rounded as the matmul that reads them would round them.

Each encoding is the kernels' own, and rounding what it decodes to gives the same again. So no result changes.
"""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tprank.batch import Floats
from tprank.kernels.dispatch import rounder
from tprank.kernels.interface import BLOCK, GROUP, LARGEST_ROTATED_PEAK, LEAST_PEAK, WIDE_GROUP

Rounding = Literal["int8", "rotated", "bfloat16"] | None
Bytes = NDArray[np.uint8]

ROUNDED_BYTES = 1 << 15
"""The smallest gather that is worth the time that rounding takes."""

_LEVELS = np.float32(127)
_GROUPS: dict[Rounding, int] = {"int8": GROUP, "rotated": WIDE_GROUP}
_BFLOAT16_NAN = 0x7FC0


def row_bytes(columns: slice, rounding: Rounding) -> int:
    width: int = columns.stop - columns.start
    if size := _GROUPS.get(rounding):
        whole = _whole_groups(columns, size)
        return 4 * width - int(whole.stop - whole.start) // size * (3 * size - 4)
    return width * (2 if rounding else 4)


def encode(buffer: Floats, columns: slice, rounding: Rounding) -> Bytes:
    """These columns, in `row_bytes` for each row."""
    if rounding is None:
        return _joined(buffer[:, columns])
    if rounding == "bfloat16":
        values = buffer[:, columns]
        bits = values.view(np.uint32)
        nearest = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        return _joined(np.where(np.isnan(values), _BFLOAT16_NAN, nearest).astype(np.uint16))
    size = _GROUPS[rounding]
    whole = _whole_groups(columns, size)
    values = buffer[:, whole]
    if rounding == "rotated":
        values = np.empty(values.shape, np.float32)
        rounder().hadamard(values, buffer[:, whole], False)
    groups = _grouped(values, size)
    peaks = np.maximum(np.abs(groups).max(axis=2, keepdims=True), LEAST_PEAK)
    if rounding == "rotated":
        short = (peaks.view(np.int32) + 0x400 & ~0x7FF).view(np.float32)
        peaks = np.where(np.maximum(peaks, short) < LARGEST_ROTATED_PEAK, short, np.float32(np.nan))
    with np.errstate(invalid="ignore"):  # a peak that isn't finite makes its group NaN again when it is decoded
        codes = np.rint(groups * (_LEVELS / peaks)).astype(np.int8)
    return _joined(buffer[:, columns.start : whole.start], buffer[:, whole.stop : columns.stop], peaks, codes)


def decode(buffer: Floats, columns: slice, rounding: Rounding, data: Bytes) -> None:
    """Write what `encode` gave into these columns."""
    if rounding is None:
        _take(data, buffer[:, columns])
    elif rounding == "bfloat16":
        out = buffer[:, columns].view(np.uint32)
        np.left_shift(data.view(np.uint16).reshape(out.shape), 16, out=out, dtype=np.uint32)
    else:
        size = _GROUPS[rounding]
        whole = _whole_groups(columns, size)
        groups = _grouped(buffer[:, whole], size)
        peaks = np.empty((*groups.shape[:2], 1), np.float32)
        for part in (buffer[:, columns.start : whole.start], buffer[:, whole.stop : columns.stop], peaks):
            data = _take(data, part)
        with np.errstate(invalid="ignore"):
            factors = peaks / BLOCK if rounding == "rotated" else peaks
            np.multiply(data.view(np.int8).reshape(groups.shape) / _LEVELS, factors, out=groups)
        if rounding == "rotated":
            rounder().hadamard(buffer[:, whole], buffer[:, whole], True)


def _whole_groups(columns: slice, size: int) -> slice:
    """A group that two ranks share has a scale that neither knows, so its values travel as they are."""
    start = min(columns.stop, -(-columns.start // size) * size)
    return slice(start, max(start, columns.stop // size * size))


def _grouped(values: Floats, size: int) -> Floats:
    return values.reshape(len(values), values.shape[1] // size, size)


def _joined(*arrays: NDArray[np.generic]) -> Bytes:
    parts = [array.ravel().view(np.uint8) for array in arrays]
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


def _take(data: Bytes, out: Floats) -> Bytes:
    out[:] = data[: out.nbytes].view(np.float32).reshape(out.shape)
    return data[out.nbytes :]
