"""RoPE, the KV cache and attention on every instruction set, against their references and in other batches."""

import numpy as np
import pytest
import torch

from tests.kernels.test_kernels import SETS, assert_same_bits, each_dtype, ints, normal
from tprank.kernels import _native, reference
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import STORAGE, ScaledPages, panels_for
from tprank.kernels.tensors import as_array

each_cache = pytest.mark.parametrize("dtype", [*STORAGE, "int8"])


def test_rotation_matches_its_reference_at_far_positions(kernels):
    positions, frequencies = ints([0, 1, 77, 131071]), np.geomspace(1, 1e-6, 9, dtype=np.float32)
    actual, expected = np.empty((2, 4, 18), np.float32)
    kernels.rotation(actual, positions, frequencies, 1.25)
    reference.rotation(expected, positions, frequencies, 1.25)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def nan_cache(heads, blocks, dim, dtype):
    shapes = (heads, blocks, dim, 16), (heads, blocks, 16, panels_for(dim) * 16)
    if dtype == "int8":
        return [ScaledPages(np.full(shape, 99, np.int8), np.full((heads, blocks, 16), np.nan, "f")) for shape in shapes]
    return [as_array(torch.full(shape, torch.nan, dtype=getattr(torch, dtype))) for shape in shapes]


@each_cache
@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize(("dim", "rotated"), [(2, 2), (19, 0), (19, 6), (36, 36), (64, 64), (64, 34)])
def test_store_rotates_and_rounds_as_its_reference_does(kernels, rng, dtype, dim, rotated, in_order):
    qkv = normal(rng, 21, 7 * dim) * np.geomspace(1e-9, 1e3, 21, dtype=np.float32)[:, None]
    rotation = normal(rng, 21, rotated) if rotated else None
    slots = ints(range(14, 35) if in_order else rng.permutation(48)[:21])
    results = []
    for implementation in (kernels, reference):
        rows, cache = qkv.copy(), nan_cache(2, 3, dim, dtype)
        assert implementation.rotate_and_store(rows, rotation, slots, *cache) is False
        results.append([rows, *map(widen, sum(cache, ()) if dtype == "int8" else cache)])
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("implementation", [*SETS.values(), reference], ids=[*SETS, "reference"])
def test_a_key_too_large_for_float16_is_reported_and_gives_nan_from_there_on(implementation):
    qkv, rows, out = np.ones((3, 12), np.float32), ints([0, 1, 2]), np.empty((1, 4), np.float32)
    qkv[1, 4], qkv[2, 4] = 65519, -65520  # the first rounds to the largest float16, the second to minus infinity
    cache = nan_cache(1, 1, 4, "float16")
    for row, overflows in enumerate([False, False, True]):
        assert implementation.rotate_and_store(qkv[[row]], None, rows[[row]], *cache) is overflows
        implementation.attend(out, qkv[[row], :4], *cache, rows[[row]], ints([0]), ints([[0]]), 1, 0, 1.0, 0)
        np.testing.assert_array_equal(out, np.nan if overflows else 1)


def test_an_int8_cache_holds_each_vector_within_half_a_step_of_its_own_grid(kernels, rng):
    qkv = normal(rng, 16, 2 * 40) * np.geomspace(1e-20, 1e30, 16, dtype=np.float32)[:, None]
    qkv[3, :40], qkv[:, 40:] = 0, qkv[:, 40:] / 1000
    keys, values = nan_cache(1, 1, 40, "int8")
    kernels.rotate_and_store(qkv, None, ints(range(16)), keys, values)
    for codes, scales, given in zip(
        (keys.codes[0, 0].T, values.codes[0, 0, :, :40]), (keys.scales, values.scales), np.hsplit(qkv, 2), strict=True
    ):
        step = np.abs(given).max(1, keepdims=True) / 127
        assert (np.abs(codes * scales[0, 0, :, None] - given) <= 0.5001 * step).all()


def test_the_softmax_is_exact_to_float32_over_the_whole_range_of_scores(kernels):
    """Each query's two scores are 0 and its own, and the values pick the second's weight."""
    scores = np.linspace(-100, 100, 4001, dtype=np.float32)[:, None]
    cache, out = nan_cache(1, 1, 1, "float32"), np.empty_like(scores)
    kernels.rotate_and_store(np.float32([[0, 0], [1, 1]]), None, ints([0, 1]), *cache)
    kernels.attend(out, scores, *cache, ints([1] * len(out)), ints([0] * len(out)), ints([[0]]), 1, 0, 1.0, 0)
    expected = torch.from_numpy(scores).double().sigmoid()
    np.testing.assert_allclose(out, expected, rtol=1e-5, atol=1e-36)
    np.testing.assert_allclose(out, expected, rtol=0, atol=2e-7)


class Paged:
    """Three sequences in scattered blocks of a cache whose other slots are NaN."""

    def __init__(self, rng, dtype, dim, heads, group, offset, longest=150):
        lengths, pages = (longest, 1, 32), panels_for(longest)
        kv_heads = -(-(heads + offset) // group)
        self.tables = ints(rng.permutation(3 * pages).reshape(3, pages))
        self.positions = ints([position for length in lengths for position in range(length)])
        self.sequences = ints(np.repeat(range(3), lengths))
        self.cache = nan_cache(kv_heads, 3 * pages, dim, dtype)
        self.slots = self.tables[self.sequences, self.positions // 16] * 16 + self.positions % 16
        self.qkv = normal(rng, sum(lengths), (heads + 2 * kv_heads) * dim)
        reference.rotate_and_store(self.qkv, None, self.slots, *self.cache)
        self.queries, self.geometry = self.qkv[:, : heads * dim], (group, offset, 2 * dim**-0.5)

    def attend(self, kernels, window, rows=slice(None)):
        queries = self.queries[rows]
        out = np.empty(queries.shape, np.float32)
        places = self.positions[rows], self.sequences[rows], self.tables
        kernels.attend(out, queries, *self.cache, *places, *self.geometry, window)
        return out


def assert_attends_alike(actual, expected, dtype, atol=2e-5):
    """In bfloat16, a weight that the two compute a last bit apart can round either way. Few are so near a tie."""
    errors = np.abs(actual - expected)
    assert errors.max() <= (2**-7 if dtype == "bfloat16" else atol)
    assert (errors > atol).mean() < 0.02


HEADS = [(8, 1, 1, 0), (19, 5, 3, 2), (64, 4, 2, 0), (80, 7, 7, 0), (128, 2, 4, 3)]


@each_cache
@pytest.mark.parametrize("window", [0, 1, 3, 37])
@pytest.mark.parametrize(("dim", "heads", "group", "offset"), HEADS)
def test_attention_matches_its_reference_with_the_same_bits_in_any_batch(
    kernels, rng, dtype, window, dim, heads, group, offset
):
    paged = Paged(rng, dtype, dim, heads, group, offset)
    whole = paged.attend(kernels, window)
    assert_attends_alike(whole, paged.attend(reference, window), dtype)
    assert_same_bits(np.concatenate([paged.attend(kernels, window, [row]) for row in range(len(whole))]), whole)
    _native.set_threads(3)
    some = np.flatnonzero(rng.random(len(whole)) < 0.3)
    assert_same_bits(paged.attend(kernels, window, some), whole[some])


@pytest.mark.parametrize(("softcap", "biased", "sunk"), [(1.5, 0, 0), (0.0, 1, 0), (0.0, 0, 1), (1.5, 1, 1)])
@pytest.mark.parametrize("window", [0, 37])
def test_caps_biases_and_sinks_match_the_reference_with_the_same_bits(kernels, rng, softcap, biased, sunk, window):
    sinks = np.float32([-200, -1, 0.5, 4, 200]) if sunk else None
    paged, bias = Paged(rng, "float32", 19, 5, 3, 2), normal(rng, 5, 299)

    def attend(kernels, rows=slice(None)):
        out, positions = np.empty(paged.queries[rows].shape, np.float32), paged.positions[rows]
        params = (*paged.geometry, window, softcap, *((bias, 149 - positions) if biased else (None, None)), sinks, 0)
        kernels.attend(out, paged.queries[rows], *paged.cache, positions, paged.sequences[rows], paged.tables, *params)
        return out

    whole = attend(kernels)
    np.testing.assert_allclose(whole, attend(reference), atol=2e-5, equal_nan=False)
    assert np.abs(whole - paged.attend(kernels, window)).max() > 0.1
    assert_same_bits(np.concatenate([attend(kernels, [row]) for row in range(len(whole))]), whole)


@pytest.mark.parametrize(("window", "biased"), [(0, False), (0, True), (3, False), (600, True)])
@pytest.mark.parametrize(
    ("dtype", "dim", "heads", "group"), [("float16", 19, 2, 1), ("bfloat16", 256, 3, 3), ("int8", 40, 2, 2)]
)
def test_a_long_context_has_the_same_bits_in_blocks_of_queries_and_split_among_threads(
    kernels, rng, window, biased, dtype, dim, heads, group
):
    paged, bias = Paged(rng, dtype, dim, heads, group, 0, longest=1560), normal(rng, heads, 3119)

    def attend(kernels, rows=slice(None)):
        out, positions = np.empty(paged.queries[rows].shape, np.float32), paged.positions[rows]
        params = (*paged.geometry, window, *((9.0, bias, 1559 - positions, None, 0) if biased else ()))
        kernels.attend(out, paged.queries[rows], *paged.cache, positions, paged.sequences[rows], paged.tables, *params)
        return out

    whole = attend(kernels)
    assert_attends_alike(whole, attend(reference), dtype)
    for threads in (1, 4):
        _native.set_threads(threads)
        for rows in ([511], [512], [1111], [1559], [0, 1559], [*range(509, 516)], [*range(1020, 1570)]):
            assert_same_bits(attend(kernels, rows), whole[rows])


@each_dtype
@pytest.mark.parametrize(("dim", "heads", "longest"), [(16, 1, 150), (48, 7, 150), (576, 2, 600)])
def test_a_latent_cache_gives_the_bits_of_one_whose_keys_and_values_are_equal(kernels, rng, dtype, dim, heads, longest):
    paged = Paged(rng, dtype, dim, heads, heads, 0, longest)
    rotation, latents = normal(rng, len(paged.qkv), 6), nan_cache(1, paged.tables.size, dim, dtype)[1]
    turned = paged.qkv[:, :-dim].copy()
    kernels.rotate_and_store(turned, rotation, paged.slots, None, latents)
    paged.qkv[:, -dim:] = turned[:, -dim:]
    kernels.rotate_and_store(paged.qkv, rotation, paged.slots, *paged.cache)
    expected, paged.cache = paged.attend(kernels, 0), (None, latents)
    assert_same_bits(turned, paged.qkv[:, :-dim])
    assert_same_bits(paged.attend(kernels, 0), expected)
    assert_attends_alike(expected, paged.attend(reference, 0), dtype, atol=1e-4)
    _native.set_threads(4)
    assert_same_bits(paged.attend(kernels, 0, [longest - 1]), expected[[longest - 1]])


@pytest.mark.parametrize(("dtype", "fault"), [("float32", np.nan), ("int8", np.nan), ("int8", -np.inf)])
def test_nan_at_one_position_reaches_only_the_rows_that_see_it(kernels, rng, dtype, fault):
    paged = Paged(rng, dtype, 8, 1, 1, 0)
    expected = paged.attend(kernels, 5)
    expected[20:25] = np.nan
    (spoilt := paged.qkv[[20]])[0, 11] = fault  # in the key
    kernels.rotate_and_store(spoilt, None, paged.slots[[20]], *paged.cache)
    np.testing.assert_array_equal(paged.attend(kernels, 5), expected)


@pytest.mark.parametrize("window", [0, 9])
def test_positions_before_the_first_are_seen_by_no_row_but_their_own(kernels, rng, window):
    paged = Paged(rng, "float32", 19, 5, 3, 2)

    def attend(kernels):
        out, places = np.empty(paged.queries.shape, np.float32), (paged.positions, paged.sequences, paged.tables)
        kernels.attend(out, paged.queries, *paged.cache, *places, *paged.geometry, window, 0.0, None, None, None, 1)
        return out

    expected = attend(kernels)
    np.testing.assert_allclose(expected, attend(reference), atol=2e-5, equal_nan=False)
    reference.rotate_and_store(paged.qkv[:1] * np.nan, None, paged.slots[:1], *paged.cache)
    expected[0] = np.nan
    np.testing.assert_array_equal(attend(kernels), expected)
