"""The integer kernels of every instruction set that runs here, against their references and plain arithmetic."""

import numpy as np
import pytest
import torch

from tprank.kernels import _native, reference
from tprank.kernels.codes import Codes, Coding
from tprank.kernels.dispatch import faulty_kernel
from tprank.kernels.interface import Activation, Kernels, groups_for, panels_for
from tprank.kernels.tensors import as_array

SETS = _native.instruction_sets()
each_width = pytest.mark.parametrize("bits", [8, 4])
with_reference = pytest.mark.parametrize("implementation", [*SETS.values(), reference], ids=[*SETS, "reference"])
PLAIN = (None, Activation.IDENTITY, False)


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def random_weights(rng, bits, panels, depth, span=1, ordered=False):
    """Codes, scales, zeros, span and order. The padding past `depth` is random too."""
    groups = groups_for(depth)
    codes = rng.integers(256, size=(panels, groups * bits, 16, 4), dtype=np.uint8)
    scales = (normal(rng, panels, -(-groups // span), 16) / 2 ** (bits - 2) / depth**0.5).astype(np.float16)
    zeros = rng.integers(256, size=scales.shape, dtype=np.uint8) if bits == 4 else None
    order = rng.permutation(depth).astype(np.int32) if ordered else None
    return codes if bits == 4 else codes.view(np.int8), scales, zeros, span, order


@each_width
@pytest.mark.parametrize("activation", Activation)
def test_the_matmul_matches_its_reference_and_writes_only_its_columns(kernels, rng, bits, activation):
    for rows in (0, 1, 2, 3, 4, 5, 6, 7, 13, 50):
        for columns, depth in ((0, 8), (1, 1), (16, 33), (37, 7), (150, 64), (20, 300)):
            gated, biased, ordered = map(bool, rng.integers(2, size=3))
            count, span = panels_for(columns) * (1 + gated), int(rng.integers(groups_for(depth))) + 1
            weights = random_weights(rng, bits, count, depth, span, ordered)
            bias = normal(rng, count * 16) if biased else None
            x = normal(rng, rows, depth + 3)[:, 2:-1]
            actual = normal(rng, rows, columns + 9)
            expected = actual.copy()
            kernels.matmul_quantised(actual[:, 4:-5], x, *weights, bias, activation, gated)
            reference.matmul_quantised(expected[:, 4:-5], x, *weights, bias, activation, gated)
            np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=5e-5)


@each_width
@pytest.mark.parametrize("depth", [45, 7001])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(kernels, rng, bits, depth):
    weights, bias, x = random_weights(rng, bits, 14, depth), normal(rng, 14 * 16), normal(rng, 270, depth)

    def multiply(x):
        out = np.empty((len(x), 101), np.float32)
        kernels.matmul_quantised(out, x, *weights, bias, Activation.SILU, True)
        return out

    alone = np.concatenate([multiply(row[None]) for row in x])
    for threads in (1, 2, 5):
        _native.set_threads(threads)
        for rows in (*range(1, 14), 25, 61, 270):
            assert multiply(x[-rows:]).tobytes() == alone[-rows:].tobytes()


@each_width
@pytest.mark.parametrize(("depth", "span", "ordered"), [(1, 1, False), (64, 1, True), (200, 3, False), (200, 7, True)])
def test_a_lookup_gives_its_references_values(kernels, rng, bits, depth, span, ordered):
    table, ids = random_weights(rng, bits, 3, depth, span, ordered), np.arange(60, dtype=np.int32)
    actual, expected = np.full((2, 60, depth), 5, np.float32)
    kernels.look_up(actual, ids, *table, 9, 41)
    reference.look_up(expected, ids, *table, 9, 41)
    np.testing.assert_array_equal(actual, expected)


@with_reference
@pytest.mark.parametrize(("bits", "byte", "weight"), [(8, 127, 127), (8, 128, -128), (4, 255, 15)])
def test_the_largest_codes_dont_saturate(implementation, bits, byte, weight):
    codes = np.full((1, bits, 16, 4), byte, np.uint8).view(np.uint8 if bits == 4 else np.int8)
    scales, zeros = np.ones((1, 1, 16), np.float16), np.zeros((1, 1, 16), np.uint8) if bits == 4 else None
    x, out = np.array([[127] * 32, [-127] * 32], np.float32), np.empty((2, 16), np.float32)
    implementation.matmul_quantised(out, x, codes, scales, zeros, 1, None, *PLAIN)
    np.testing.assert_array_equal(out, np.broadcast_to(x[:, :1] * 32 * weight, out.shape))


@with_reference
@each_width
def test_a_value_that_is_not_finite_makes_its_row_nan_and_a_tiny_or_huge_one_doesnt(implementation, rng, bits):
    x, out = normal(rng, 8, 70), np.empty((8, 16), np.float32)
    x[0, 3], x[1, 40], x[2, 69], x[3, 0] = np.nan, np.inf, -np.inf, -np.nan
    x[4:] *= np.array([[0], [1e-42], [1e-36], [1e30]], np.float32)
    weights = random_weights(rng, bits, 1, 70)
    weights[1][:, :, 5] = 0  # a weight of zero must not hide it either
    implementation.matmul_quantised(out, x, *weights, None, Activation.RELU, False)
    assert np.isnan(out[:4]).all()
    assert np.abs(out[4:7]).max() < 1e-30
    assert 1e29 < out[7].max() < 1e32


def quantised(implementation, bits, weights, importance=None):
    out = Codes.empty(Coding(f"int{bits}"), len(weights), groups_for(weights.shape[1]))
    importance = np.ones(out.values.shape[1], np.float32) if importance is None else importance
    assert implementation.quantise(out.values, out.scales, out.zeros, weights, importance)
    return out


def awkward_weights(rng):
    weights = normal(rng, 203, 96) * np.geomspace(1e-9, 1e4, 203, dtype=np.float32)[:, None]
    weights[0], weights[1], weights[2], weights[3] = 0, 0.25, -3, np.abs(normal(rng, 96)) + 5
    weights[4] = np.eye(96)[7]
    return weights


@each_width
def test_rounding_finds_the_codes_that_its_reference_finds(kernels, rng, bits):
    weights, importance = awkward_weights(rng), rng.uniform(0.1, 10, 96).astype(np.float32)
    importance[70:] = 0
    _native.set_threads(2)
    actual, expected = (quantised(implementation, bits, weights, importance) for implementation in (kernels, reference))
    for part in ("values", "scales", "zeros"):
        np.testing.assert_array_equal(getattr(actual, part), getattr(expected, part))


@with_reference
@each_width
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_narrow_and_ragged_weights_are_rounded_as_their_padded_float32_values(implementation, rng, bits, dtype):
    weights = torch.from_numpy(normal(rng, 37, 70)).to(dtype)
    actual = quantised(implementation, bits, as_array(weights))
    expected = quantised(reference, bits, np.pad(weights.float().numpy(), ((0, 0), (0, 26))))
    np.testing.assert_array_equal(actual.weights(), expected.weights())


@with_reference
@pytest.mark.parametrize("value", [np.nan, np.inf, -400_001])
def test_a_weight_that_can_not_be_rounded_is_reported(implementation, rng, value):
    weights = normal(rng, 37, 70)
    weights[20, 69] = value
    out = Codes.empty(Coding.INT8, 37, 3)
    assert not implementation.quantise(out.values, out.scales, None, weights, np.ones(96, np.float32))


@each_width
def test_rounding_keeps_awkward_groups_within_a_few_steps(kernels, rng, bits):
    weights = awkward_weights(rng)
    errors = np.abs(quantised(kernels, bits, weights).weights() - weights).reshape(-1, 32).max(1)
    steps = np.abs(weights).reshape(-1, 32).max(1) / 2 ** (bits - 1)
    assert (errors <= 2 * steps + 2.0 ** (bits - 25)).all()  # float16 scales are multiples of 2^-24


@each_width
def test_rounding_is_closer_than_min_max_and_closest_where_it_matters(kernels, rng, bits):
    weights = normal(rng, 2000, 32)
    low, high = weights.min(1, keepdims=True), weights.max(1, keepdims=True)
    base, step = (low, (high - low) / 15) if bits == 4 else (0, np.maximum(high, -low) / 127)
    min_max = np.square(np.round((weights - base) / step) * step + base - weights)
    errors = quantised(kernels, bits, weights).weights() - weights
    assert np.abs(errors / step).max() < (1 if bits == 4 else 0.7)  # a closer grid may clip a group's extremes
    assert np.square(errors).mean() < 0.88 * min_max.mean()
    importance = np.where(np.arange(32) < 4, 16, 1).astype(np.float32)
    errors = np.square(quantised(kernels, bits, weights, importance).weights() - weights)
    assert errors[:, :4].mean() < 0.6 * errors[:, 4:].mean()


def test_every_set_passes_its_self_check(kernels):
    assert faulty_kernel(kernels) is None


@pytest.mark.parametrize("name", [name for name in vars(Kernels) if not name.startswith("_")])
def test_the_self_check_names_a_kernel_that_is_slightly_wrong(name):
    class Faulty:
        def __getattr__(self, called):
            def call(out, *arguments):
                getattr(SETS["portable"], called)(out, *arguments)
                if called == name:
                    out[(-1,) * out.ndim] += 1

            return call

    assert faulty_kernel(Faulty()) == name
