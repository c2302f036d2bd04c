"""The recurrent kernels, against their references and against themselves in other chunks."""

import numpy as np
import pytest

from tests.kernels.test_kernels import SETS, assert_same_bits, ints, normal
from tprank.kernels import _native, reference
from tprank.kernels.interface import Activation

POSITIONS, SLOTS, SAVES = (
    ints([*range(7), *range(4, 9)]),
    ints([3] * 7 + [0] * 5),
    ints([-1] * 5 + [1] + [-1] * 5 + [2]),
)


def convolution(rng, columns, taps):
    constants = normal(rng, taps, columns), normal(rng, columns), Activation.SILU
    return "convolve", columns, [normal(rng, 12, columns)], constants, normal(rng, 4, taps - 1, columns)


def scan(rng, heads, key_dim, value_dim, has_betas):
    keys = [normal(rng, 12, (heads + 2) // 2 * key_dim, scale=key_dim**-0.5) for _ in range(2)]
    rows = [*keys, normal(rng, 12, heads * value_dim), normal(rng, 12, heads, scale=10)]
    rows.append(normal(rng, 12, heads) if has_betas else None)
    constants = np.abs(normal(rng, heads, 5)) * np.float32([1, 1, 0.1, 5, 1])
    return "scan", heads * value_dim, rows, (constants, 2, 1), normal(rng, 4, heads, key_dim, value_dim)


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (convolution, (5, 1)),
        (convolution, (1100, 4)),
        (scan, (3, 7, 5, True)),
        (scan, (5, 128, 128, True)),
        (scan, (4, 16, 150, False)),
    ],
)
def test_a_recurrence_matches_its_reference_and_has_the_same_bits_in_any_chunks(name, make, sizes):
    kernel, width, inputs, constants, first_states = make(np.random.default_rng(0), *sizes)

    def run(kernels, chunk):
        out, states = np.empty((12, width), np.float32), first_states.copy()
        for rows in (slice(start, start + chunk) for start in range(0, 12, chunk)):
            given = [each if each is None else each[rows] for each in inputs]
            getattr(kernels, kernel)(out[rows], *given, *constants, states, POSITIONS[rows], SLOTS[rows], SAVES[rows])
        return np.concatenate([out.ravel(), states.ravel()])

    whole = run(SETS[name], 12)
    np.testing.assert_allclose(whole, run(reference, 12), rtol=1e-4, atol=1e-4)
    _native.set_threads(3)
    try:
        for chunk in (1, 5, 12):
            assert_same_bits(run(SETS[name], chunk), whole)
    finally:
        _native.set_threads(1)
