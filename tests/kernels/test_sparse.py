"""Sparse attention's two kernels on every instruction set."""

import numpy as np
import pytest

from tests.kernels.test_attention import Paged, assert_attends_alike, nan_cache
from tests.kernels.test_kernels import assert_same_bits, ints, normal
from tprank.kernels import _native, reference
from tprank.kernels.interface import panels_for


class Sparse(Paged):
    """Some rows of three sequences, in a latent cache. Whole numbers make scores exact, and many of them equal."""

    def __init__(self, rng, dtype, dim, heads, longest, first):
        super().__init__(rng, dtype, dim, heads, heads, 0, longest)
        self.qkv[:] = self.qkv.round()
        self.latents, self.dtype, self.first = nan_cache(1, self.tables.size, dim, dtype)[1], dtype, first
        reference.rotate_and_store(self.qkv[:, -dim:], None, self.slots, None, self.latents)
        self.cache, self.weights = (None, self.latents), normal(rng, len(self.qkv), heads).round()
        self.rows = np.unique([*range(12), *rng.integers(len(self.qkv), size=25), longest - 1, longest])

    def _arguments(self, rows):
        return self.queries[rows], self.latents, self.positions[rows], self.sequences[rows], self.tables, self.first

    def select(self, kernels, wanted, rows):
        selection = np.empty((len(rows), wanted + 2), np.float32)[:, 1:-1]
        kernels.select_positions(selection, *self._arguments(rows), self.weights[rows])
        return selection

    def attend_selected(self, kernels, selection, rows):
        out = np.empty(self.queries[rows].shape, np.float32)
        room = nan_cache(1, panels_for(selection.shape[1]), self.latents.shape[3], self.dtype)
        kernels.attend_selected(out, selection, *self._arguments(rows), self.geometry[-1], *room)
        return out


@pytest.mark.parametrize(
    ("dtype", "dim", "heads", "longest", "wanted", "first"),
    [("float32", 16, 1, 150, 1, 0), ("bfloat16", 48, 7, 150, 9, 1), ("float16", 32, 13, 1100, 530, 0)],
)
def test_both_kernels_match_their_references_with_the_same_bits_in_any_batch_on_any_threads(
    kernels, rng, dtype, dim, heads, longest, wanted, first
):
    case = Sparse(rng, dtype, dim, heads, longest, first)
    selection = case.select(kernels, wanted, case.rows)
    np.testing.assert_array_equal(selection, case.select(reference, wanted, case.rows))
    whole = case.attend_selected(kernels, selection, case.rows)
    assert_attends_alike(whole, case.attend_selected(reference, selection, case.rows), dtype)
    _native.set_threads(3)
    for index, row in enumerate(case.rows):
        alone = case.select(kernels, wanted, [row])
        np.testing.assert_array_equal(alone[0], selection[index])
        assert_same_bits(case.attend_selected(kernels, alone, [row])[0], whole[index])


def test_a_row_within_the_limit_has_the_bits_of_dense_attention_whatever_its_selection(kernels, rng):
    case = Sparse(rng, "float16", 32, 5, 600, 0)
    selection = np.full((len(case.rows), 600), np.nan, np.float32)
    assert_same_bits(case.attend_selected(kernels, selection, case.rows), case.attend(kernels, 0, case.rows))


def test_nan_is_selected_first_and_of_equal_scores_the_earliest(kernels):
    keys = np.zeros((1, 1, 16, 16), np.float32)
    keys[0, 0, :, 0] = [2, -5, 0, 1, -1, -0.0, np.nan, 1, 0, 3, 0, 0, 0, 0, 0, 0]  # a negative weight puts zeros first
    selection, query = np.empty((1, 4), np.float32), np.eye(1, 16, dtype=np.float32)
    for weight, expected in [(1, [0, 3, 6, 9]), (-1, [1, 2, 4, 6])]:
        kernels.select_positions(selection, query, keys, ints([15]), ints([0]), ints([[0]]), 0, np.float32([[weight]]))
        assert selection[0].tolist() == expected
