"""Every instruction set that runs here, against the reference kernels and against itself in other batches."""

import numpy as np
import pytest
import torch

from tprank.batch import Draw
from tprank.kernels import _native, dispatch, reference
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import STORAGE, Activation, panels_for
from tprank.kernels.tensors import as_array

SETS = _native.instruction_sets()
FUSED_DIGEST = "8aeb745bc4beecf5256b4f4fc83e9f9cc91f27e02027432df3c76f0f665561c6"
each_dtype = pytest.mark.parametrize("dtype", STORAGE)


def normal(rng, *shape, dtype="float32", scale=1.0):
    return as_array(torch.from_numpy(rng.normal(size=shape) * scale).to(getattr(torch, dtype)))


def ints(values):
    return np.array(values, np.int32)


def assert_same_bits(actual, expected):
    np.testing.assert_array_equal(actual.view(np.uint32), expected.view(np.uint32))


def paired(panels):
    padded = np.pad(panels.astype(np.uint32), ((0, 0), (0, panels.shape[1] % 2), (0, 0)))
    return padded[:, 0::2] | padded[:, 1::2] << 16


def matmul(kernels, out, x, panels, *rest, rounds=False):
    """The kernel for panels [P, K, 16] of any float type."""
    if panels.dtype != np.uint16:
        return kernels.matmul(out, x, panels, *rest)
    return kernels.matmul_bfloat16(out, x, paired(panels), rounds, *rest)


each_matmul = pytest.mark.parametrize(("dtype", "rounds"), [*((dtype, False) for dtype in STORAGE), ("bfloat16", True)])


@each_matmul
@pytest.mark.parametrize("activation", Activation)
def test_matmul_matches_its_reference_and_writes_only_its_columns(kernels, rng, dtype, rounds, activation):
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 13, 50):
        for columns, depth in ((0, 8), (1, 1), (16, 33), (37, 7), (150, 65), (20, 300)):
            gated, biased = map(bool, rng.integers(2, size=2))
            count = panels_for(columns) * (1 + gated)
            panels = normal(rng, count, depth, 16, dtype=dtype, scale=2 / depth**0.5)
            bias = normal(rng, count * 16) if biased else None
            x = normal(rng, rows, depth + 3)[:, 2:-1]
            actual = normal(rng, rows, columns + 9)
            expected = actual.copy()
            matmul(kernels, actual[:, 4:-5], x, panels, bias, activation, gated, rounds=rounds)
            matmul(reference, expected[:, 4:-5], x, panels, bias, activation, gated, rounds=rounds)
            np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)


@each_matmul
@pytest.mark.parametrize("depth", [45, 3001])
def test_a_matmul_row_has_the_same_bits_in_any_batch_on_any_threads(kernels, rng, dtype, rounds, depth):
    panels, bias, x = normal(rng, 14, depth, 16, dtype=dtype), normal(rng, 14 * 16), normal(rng, 270, depth)

    def multiply(x):
        out = np.empty((len(x), 101), np.float32)
        matmul(kernels, out, x, panels, bias, Activation.SILU, True, rounds=rounds)
        return out

    alone = np.concatenate([multiply(row[None]) for row in x])
    for threads in (1, 2, 5):
        _native.set_threads(threads)
        for rows in (*range(1, 14), 25, 61, 270):
            assert_same_bits(multiply(x[-rows:]), alone[-rows:])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_weight_is_widened_exactly(kernels, dtype):
    panels = np.arange(1 << 16, dtype=np.uint16).view(STORAGE[dtype]).reshape(-1, 1, 16)
    out = np.empty((1, 1 << 16), np.float32)
    matmul(kernels, out, np.ones((1, 1), np.float32), panels, None, Activation.IDENTITY, False)
    np.testing.assert_array_equal(out[0], widen(panels).ravel())


def test_activations_are_rounded_to_the_nearest_bfloat16_and_ties_to_even(kernels):
    x = np.float32([1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -3.4e38, 1e-39, np.nan])[:, None]
    out, one = np.empty_like(x), as_array(torch.ones(1, 1, 16, dtype=torch.bfloat16))
    matmul(kernels, out, x, one, None, Activation.IDENTITY, False, rounds=True)
    np.testing.assert_array_equal(out[:, 0], [1, 1 + 2**-6, 1 + 2**-7, -np.inf, 0, np.nan])
    assert np.float32(1e-39) * np.float32(2) > 0  # this thread has its subnormals back


@pytest.mark.parametrize("name", sorted(SETS.keys() - {"portable"}))
def test_a_product_of_bfloat16_pairs_is_two_fused_multiply_adds_without_subnormals(rng, name):
    """The oracle is exact arithmetic in float64, rounded at each step."""
    x, panels = normal(rng, 40, 2, dtype="bfloat16", scale=2.0**-63), normal(rng, 50, 2, 16, dtype="bfloat16")
    x, panels = np.tile(widen(x), 3), as_array(torch.from_numpy(np.tile(widen(panels), (3, 1)) * 2.0**-62).bfloat16())
    actual, expected = np.zeros((2, 40, 800), np.float32)
    matmul(SETS[name], actual, x, panels, None, Activation.IDENTITY, False, rounds=True)
    for k in (1, 0, 3, 2, 5, 4):
        expected = (expected + np.outer(x[:, k].astype(np.float64), widen(panels)[:, k])).astype(np.float32)
        expected[np.abs(expected) < 2.0**-126] = 0
    assert 0.1 < (expected == 0).mean() < 0.9
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("activation", Activation)
def test_activations_hold_far_from_zero_and_pass_nan_on(kernels, activation):
    x = np.array([*np.linspace(-120, 120, 4801), -1e15, 1e15, np.nan], np.float32)[:, None]
    actual = np.empty_like(x)
    kernels.matmul(actual, x, np.ones((1, 1, 16), np.float32), None, activation, False)
    expected = reference.ACTIVATIONS[activation](torch.from_numpy(x).double())
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize(("width", "runs"), [(1, 1), (7, 3), (16, 2), (57, 1), (960, 1), (8, 0)])
def test_norm_matches_its_reference_in_place(kernels, rng, width, runs, centered):
    weight, bias = normal(rng, width), normal(rng, width) if centered else None
    actual = normal(rng, 19, width * runs + 2) + 3
    expected = actual.copy()
    kernels.norm(actual[:, 1:-1], actual[:, 1:-1], weight, bias, 1e-5, centered)
    reference.norm(expected[:, 1:-1], expected[:, 1:-1], weight, bias, 1e-5, centered)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32])
def test_packing_writes_only_its_outputs(kernels, rng, dtype):
    _native.set_threads(3)
    for count, depth in ((0, 4), (1, 1), (37, 129), (80, 300)):
        rows, outputs = rng.integers(255, size=(count, depth), dtype=dtype), ints(rng.permutation(96)[:count])
        actual = rng.integers(255, size=(6, depth, 16), dtype=dtype)
        expected = actual.copy()
        kernels.pack(actual, rows, outputs)
        reference.pack(expected, rows, outputs)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("columns", [0, 1, 16, 45])
def test_scale_add_rounds_as_numpy_does(kernels, rng, columns):
    x, y = normal(rng, 2, 19, columns + 3)[:, :, 1:-2]
    out = np.empty_like(x)
    kernels.scale_add(out, x, 0.3, None)
    assert_same_bits(out, x * np.float32(0.3))
    expected = out + y
    kernels.scale_add(y, x, 0.3, y)
    assert_same_bits(y, expected)


STRETCH = 1024  # of logits, in the kernels
FILTERS = [
    (0, 1, 0),
    (1, 1, 0),
    (40, 0.8, 0),
    (3000, 1, 0),
    (0, 0.9, 0),
    (0, 1e-9, 0),
    (0, 1, 0.05),
    (9000, 0.99, 1e-3),
]


@pytest.mark.parametrize("count", [1, 17, STRETCH, 40 * STRETCH + 5])
@pytest.mark.parametrize("temperature", [0, 1e-30, 0.7, 1e30])
def test_the_sampler_draws_its_references_tokens_on_any_threads(kernels, count, temperature):
    """With this seed, no random number lies within float32's rounding of a token's edge."""
    rng = np.random.default_rng(1)
    logits = normal(rng, 3, count, scale=4)
    logits[1] = logits[1].round()  # ties, which every filter keeps together
    logits[2, 1::7] = -np.inf
    filters = [each for each in FILTERS if temperature < 1 or each[1] == 1]  # float32 can't rank such weights
    draws = np.array([Draw(row, temperature, *each, rng.random()) for each in filters for row in range(3)])
    expected, alone, shared = np.empty((3, len(draws)), np.float32)
    reference.sample(expected, logits, draws)
    kernels.sample(alone, logits, draws)
    _native.set_threads(3)
    kernels.sample(shared, logits, draws)
    assert alone.tolist() == shared.tolist() == expected.tolist()


@pytest.mark.parametrize("count", [3, 70, 2 * STRETCH + 5])
def test_the_sampler_refuses_logits_that_are_not_finite(kernels, count):
    logits, tokens = np.zeros((4, count), np.float32), np.empty(8, np.float32)
    logits[0, 1], logits[1, -1], logits[2, count // 2], logits[3] = np.nan, np.nan, np.inf, -np.inf
    kernels.sample(tokens, logits, np.array([Draw(row, heat, 2, 0.5, 0, 0.5) for row in range(4) for heat in (0, 1)]))
    assert tokens.tolist() == [-1] * 8


def test_ascending_rows_are_taken_in_place(kernels, rng):
    x, rows = normal(rng, 6, 9), ints([0, 2, 3, 5])
    expected = x[rows]
    kernels.take_rows(x[:4], x, rows)
    assert_same_bits(x[:4], expected)


@pytest.mark.parametrize("count", [1, 17, 70, 40 * STRETCH + 5])
def test_log_softmax_is_exact_to_float32_on_any_threads_and_tells_of_what_is_not_finite(kernels, rng, count):
    logits, (alone, shared) = normal(rng, count, scale=4), np.empty((2, count), np.float32)
    logits[1::7] = -np.inf
    assert kernels.log_softmax(alone, logits)
    np.testing.assert_allclose(alone, torch.from_numpy(logits).double().log_softmax(0), rtol=2e-7, atol=1e-6)
    _native.set_threads(3)
    kernels.log_softmax(shared, logits)
    assert_same_bits(shared, alone)
    for index, value in [(0, np.nan), (-1, np.nan), (count // 2, np.inf), (slice(None), -np.inf)]:
        spoilt = logits.copy()
        spoilt[index] = value
        assert not kernels.log_softmax(shared, spoilt)


@pytest.mark.parametrize("count", [1, 63, 200, 5000])
def test_top_k_gives_the_best_first_and_the_lowest_id_among_equals(kernels, rng, count):
    ties = np.where(rng.random(count) < 0.3, -np.inf, normal(rng, count).round(1)).astype(np.float32)
    for scores in (normal(rng, count), ties, np.sort(ties), np.full(count, -np.inf, np.float32)):
        for wanted in {0, 1, min(9, count), count // 2, count}:
            kernels.top_k(ids := np.empty(wanted, np.int32), scores)
            assert ids.tolist() == sorted(range(count), key=lambda index: -scores[index])[:wanted]


@each_dtype
def test_a_lookup_writes_the_rows_of_its_own_entries(kernels, rng, dtype):
    panels, ids = normal(rng, 3, 7, 16, dtype=dtype), ints([139, 99, 100, 140, 117, 0])
    actual, expected = np.full((2, 6, 9), 5, np.float32)
    expected[[0, 2, 4], 1:-1] = widen(panels)[[2, 0, 1], :, [7, 0, 1]]
    kernels.look_up(actual[:, 1:-1], ids, paired(panels) if dtype == "bfloat16" else panels, 100, 40)
    np.testing.assert_array_equal(actual, expected)


def test_every_set_with_a_fused_multiply_add_gives_these_very_bits():
    """Hosts of unlike processors share a model on the strength of this."""
    digests = {name: dispatch.digest(kernels) for name, kernels in SETS.items()}
    assert digests.pop("portable") == dispatch.PORTABLE_DIGEST != FUSED_DIGEST
    assert digests == dict.fromkeys(digests, FUSED_DIGEST)
    assert dispatch.FUSED_DIGEST == FUSED_DIGEST
