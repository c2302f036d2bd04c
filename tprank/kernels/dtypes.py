"""Conversions among the float types that weights and caches are stored in. NumPy holds bfloat16 as uint16."""

import numpy as np

from tprank.kernels.interface import STORAGE, Stored


def widen(array: Stored) -> Stored:
    """The values as float32."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32, copy=False)


def convert(array: Stored, dtype: str) -> Stored:
    """The values in a type of STORAGE, rounded to nearest with ties to even, as torch rounds them."""
    values = widen(array)
    if dtype != "bfloat16":
        with np.errstate(over="ignore"):
            return values.astype(STORAGE[dtype], copy=False)
    bits = values.view(np.uint32)
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    rounded[np.isnan(values)] = 0x7FC0
    return rounded.astype(np.uint16)
