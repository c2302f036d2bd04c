"""What travels rounded gives the real matmuls the bits that the unrounded values would."""

from itertools import pairwise

import numpy as np
import pytest

from tprank.kernels import dispatch
from tprank.kernels.interface import GROUP, PANEL, Activation
from tprank.parallel.rounding import decode, encode, row_bytes

WIDTH, BOUNDS = 200, (0, 0, 16, 20, 112, 160, 200)


def activations():
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(300, WIDTH)) * 10.0 ** rng.uniform(-44, 36, (300, 1))).astype(np.float32)
    x[0], x[1, 40], x[2, 70], x[3, 130] = 0, np.inf, np.nan, -3e38
    x[4] = np.arange(WIDTH) % 32 + 0.5  # ties
    x[4, ::32] = 127
    x[5] = ((np.arange(WIDTH, dtype=np.uint32) << 15) + 0x3F800000).view(np.float32)
    x[6, 50] = np.array(0xFFFFFFFF, np.uint32).view(np.float32)
    return x


def product(kernels, rounding, x):
    rng, out, groups = np.random.default_rng(1), np.empty((len(x), PANEL), np.float32), -(-WIDTH // GROUP)
    if rounding == "int8":
        codes = rng.integers(-127, 128, (1, groups * GROUP // 4, PANEL, 4), np.int8)
        scales = np.full((1, groups, PANEL), 2.0**-14, np.float16)
        kernels.matmul_quantised(out, x, codes, scales, None, 1, None, None, Activation.IDENTITY, False)
    else:
        pairs = rng.integers(0x3C00, 0x3E00, (1, WIDTH // 2, PANEL, 2), np.uint16).view(np.uint32)[..., 0]
        kernels.matmul_bfloat16(out, x, pairs, bool(rounding), None, Activation.IDENTITY, False)
    return out


@pytest.mark.parametrize("kernels", dispatch.native_sets().values(), ids=dispatch.native_sets())
@pytest.mark.parametrize("rounding", ["int8", "bfloat16", None])
def test_a_matmul_can_not_tell(kernels, rounding):
    x = activations()
    arrived = np.full_like(x, 7)
    for columns in (slice(*bounds) for bounds in pairwise(BOUNDS)):
        data = encode(x, columns, rounding)
        assert len(data) == len(x) * row_bytes(columns, rounding)
        decode(arrived, columns, rounding, data)
    assert np.array_equal(arrived, x, equal_nan=True) == (rounding is None)
    assert np.array_equal(product(kernels, rounding, arrived), product(kernels, rounding, x), equal_nan=True)


def test_sizes():
    assert [row_bytes(slice(0, 1280), rounding) for rounding in (None, "bfloat16", "int8")] == [5120, 2560, 1440]
