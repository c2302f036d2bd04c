"""The kernels of a mixture of experts, and those of FP8 and FP4 weights, in every instruction set that runs here."""

from itertools import accumulate

import numpy as np
import pytest
import torch

from tprank.kernels import _native, reference
from tprank.kernels.interface import Activation, ExpertRouting, QuantisedPanels, Router, groups_for, panels_for
from tprank.kernels.tensors import as_array

SETS = _native.instruction_sets()
KINDS = [
    "float32",
    "bfloat16",
    "fp8",
    "fp8 by float32",
    "8 rotated",
    "4 rotated",
    "4 zeros bfloat16",
    "8 float32",
    "6 sub_scales",
    "4 exponents",
]
PLAIN = (None, Activation.IDENTITY, False)
with_reference = pytest.mark.parametrize("implementation", [*SETS.values(), reference], ids=[*SETS, "reference"])


def normal(rng, *shape, dtype="float32", scale=1.0):
    return as_array(torch.from_numpy(rng.normal(size=shape) * scale).to(getattr(torch, dtype)))


def random_weights(rng, random_panels, kind, panels, depth, span=1):
    """The name of a matmul, and its arguments from the weights up to the bias."""
    groups, size = groups_for(depth), depth**-0.5
    scales = panels, -(-groups // span), 16
    if kind == "float32":
        return "matmul", [normal(rng, panels, depth, 16, scale=size)]
    if kind == "bfloat16":
        return "matmul_bfloat16", [
            normal(rng, panels, -(-depth // 2), 32, dtype=kind, scale=size).view(np.uint32),
            True,
        ]
    if kind.startswith("fp8"):
        codes = rng.integers(256, size=(panels, -(-depth // 2), 32), dtype=np.uint8)
        return "matmul_float8", [
            np.where(codes & 127 == 127, 0, codes).view(np.uint16),
            normal(rng, *scales, scale=size / 100),
            span,
            kind == "fp8",
        ]
    return "matmul_quantised", [random_panels(kind, panels, depth, span)]


def some_panels(weights, own):
    parts = [part[own] if isinstance(part, np.ndarray) else part for part in weights]
    return [QuantisedPanels(*some_panels(part, own)) if isinstance(part, tuple) else part for part in parts]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("rows", "k", "is_shared"), [(1, 3, True), (9, 2, False), (7, 4, True), (400, 3, True)])
def test_a_visit_has_the_bits_of_its_experts_own_matmul_and_writes_only_its_columns(
    kernels, rng, random_panels, kind, rows, k, is_shared
):
    columns, depth = np.int32([[0, 37], [5, 5], [16, 150], [3, 4]]), 170
    for gated, threads in ((False, 1), (True, 3)):
        _native.set_threads(threads)
        bounds = list(accumulate((panels_for(stop - start) << gated for start, stop in columns), initial=0))
        name, weights = random_weights(rng, random_panels, kind, bounds[-1], depth, span=threads)
        chosen, bias = rng.integers(4, size=rows * k, dtype=np.int32), normal(rng, bounds[-1] * 16)
        x, actual = normal(rng, rows if is_shared else rows * k, depth), normal(rng, rows * k, 155)
        near, expected, rest = actual.copy(), actual.copy(), (Activation.SILU, gated)
        getattr(kernels, name)(actual, x, *weights, bias, *rest, ExpertRouting(chosen, columns))
        getattr(reference, name)(near, x, *weights, bias, *rest, ExpertRouting(chosen, columns))
        np.testing.assert_allclose(actual, near, rtol=5e-5, atol=5e-5)
        for expert, (start, stop) in enumerate(columns):
            own, visits = slice(*bounds[expert : expert + 2]), np.flatnonzero(chosen == expert)
            out = np.empty((len(visits), stop - start), np.float32)
            panels = some_panels(weights, own)
            getattr(kernels, name)(
                out, x[visits // (k if is_shared else 1)], *panels, bias.reshape(-1, 16)[own].ravel(), *rest
            )
            expected[visits, start:stop] = out
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("kind", ["fp8", "4 exponents", "4 zeros bfloat16"])
@pytest.mark.parametrize("span", [1, 2, 3, 4, 8, 11])
def test_a_row_has_the_same_bits_in_any_batch_whatever_shares_a_scale(kernels, rng, random_panels, kind, span):
    (name, weights), x = random_weights(rng, random_panels, kind, 7, 333, span), normal(rng, 31, 333)
    whole, near, alone = np.empty((3, 31, 100), np.float32)
    getattr(kernels, name)(whole, x, *weights, *PLAIN)
    getattr(reference, name)(near, x, *weights, *PLAIN)
    for row in range(31):
        getattr(kernels, name)(alone[row : row + 1], x[row : row + 1], *weights, *PLAIN)
    np.testing.assert_allclose(whole, near, rtol=2e-5, atol=2e-5)
    np.testing.assert_array_equal(alone, whole)


@with_reference
@pytest.mark.parametrize(("rounds", "rows"), [(False, 2), (True, 2), (True, 30)])
def test_every_fp8_code_has_the_value_that_torch_gives_it(implementation, rounds, rows):
    codes = np.delete(np.arange(256, dtype=np.uint8), [127, 255])
    pairs, out = np.stack([codes, codes[::-1]], axis=1), np.empty((rows, 254), np.float32)
    panels = np.pad(pairs, ((0, 2), (0, 0))).view(np.uint16).reshape(16, 1, 16)
    x = np.tile(np.eye(2, dtype=np.float32), (rows // 2, 1))
    implementation.matmul_float8(out, x, panels, np.ones((16, 1, 16), np.float32), 1, rounds, *PLAIN)
    np.testing.assert_array_equal(out[-2:].T, torch.from_numpy(pairs).view(torch.float8_e4m3fn).float())


@with_reference
def test_every_fp4_code_has_its_value(implementation):
    codes, out = np.zeros((1, 4, 16, 4), np.uint8), np.empty((2, 16), np.float32)
    codes[0, 0, :, 0] = np.arange(16) | np.arange(16)[::-1] << 4
    x = 127 * np.eye(32, dtype=np.float32)[[0, 4]]
    panel = QuantisedPanels(codes.view(np.uint32).reshape(1, 1, 4, 16), np.full((1, 1, 16), 130, np.uint8))
    implementation.matmul_quantised(out, x, panel, *PLAIN)
    values = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    np.testing.assert_allclose(out / (127 * 8), [values, values[::-1]], rtol=1e-6)


@with_reference
def test_a_limit_clamps_the_gate_from_above_and_the_up_from_both_sides(implementation):
    gates, ups, panels = (
        np.float32([-9, 1, 9, 9, np.nan]),
        np.float32([1, -9, 9, np.nan, 1]),
        np.zeros((2, 1, 16), np.float32),
    )
    panels[:, 0, :5], out = (gates, ups), np.empty((1, 5), np.float32)
    visits = ExpertRouting(np.int32([0]), np.int32([[0, 5]]), 2.0)
    implementation.matmul(out, np.ones((1, 1), np.float32), panels, None, Activation.IDENTITY, True, visits)
    np.testing.assert_array_equal(out[0], [-18, -1, 6, np.nan, np.nan])


def routed(implementation, logits, k, router):
    weights, chosen = np.empty((len(logits), k), np.float32), np.empty((len(logits), k), np.int32)
    implementation.route(weights, chosen, np.float32(logits), *router)
    return weights, chosen


ROUTERS = [Router(), Router(normalise=False), Router(sigmoid=True), Router(None, True, False, 2.5, 5, 2)]


@pytest.mark.parametrize("router", ROUTERS, ids=str)
@pytest.mark.parametrize("experts", [10, 385])
def test_a_router_matches_its_reference(kernels, rng, router, experts):
    _native.set_threads(3)
    for own in (router, router._replace(bias=normal(rng, experts), expert_scales=normal(rng, experts))):
        logits = normal(rng, 30, experts, scale=2)
        (weights, chosen), expected = routed(kernels, logits, 3, own), routed(reference, logits, 3, own)
        np.testing.assert_array_equal(chosen, expected[1])
        np.testing.assert_allclose(weights, expected[0], rtol=1e-5)


@with_reference
def test_a_bias_and_the_groups_sway_the_choice_and_not_the_weights(implementation):
    odds = np.array([[0.9, 0.1, 0.6, 0.5, 0.2, 0.3]])
    router = Router(np.float32([0, 0, 0, 0, 0.7, 0]), sigmoid=True, scale=2.0, groups=3, top_groups=2)
    weights, chosen = routed(implementation, np.log(odds / (1 - odds)), 2, router)
    assert chosen.tolist() == [[2, 4]]
    np.testing.assert_allclose(weights, [[1.5, 0.5]], rtol=1e-6)


@with_reference
@pytest.mark.parametrize("router", ROUTERS, ids=str)
def test_the_first_of_equal_experts_wins_and_nan_spoils_only_its_row(implementation, router):
    logits = np.zeros((4, 10))
    logits[1], logits[2, 0], logits[3, -1] = np.nan, np.nan, np.nan
    weights, chosen = routed(implementation, logits, 3, router)
    assert chosen[0].tolist() == [0, 1, 2]
    assert all(0 <= a < b < c < 10 for a, b, c in chosen)
    assert np.isnan(weights).tolist() == [[False] * 3, *[[True] * 3] * 3]


@pytest.mark.parametrize("columns", [0, 1, 45])
def test_a_weighted_sum_adds_in_order_and_in_place(kernels, rng, columns):
    x, weights, y = normal(rng, 19, 3, columns), normal(rng, 19, 3), normal(rng, 19, columns)
    expected = y + x[:, 0] * weights[:, :1] + x[:, 1] * weights[:, 1:2] + x[:, 2] * weights[:, 2:]
    kernels.weighted_sum(y, x.reshape(57, columns), weights, y)
    np.testing.assert_array_equal(y, expected)
