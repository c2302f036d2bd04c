"""Each Triton kernel against its torch reference, on buffers whose margins are poisoned."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from tprank.backends.interface import AttentionMetadata, AttentionParams, CacheLayout
from tprank.backends.triton import self_check
from tprank.backends.triton.backend import TritonBackend
from tprank.backends.triton.cases import WHOLE, AttentionCase, ByHeadCase, LinearCase, MixtureCase, NormCase
from tprank.backends.triton.self_check import TOLERANCES, KernelFault, check_case
from tprank.backends.triton.tiles import Tiles
from tprank.batch import Draw
from tprank.kernels import reference
from tprank.kernels.interface import Activation, Router
from tprank.kernels.tensors import expert_chooser
from tprank.kernels.triton import attention

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


class Poisoned(TritonBackend):
    """Every buffer is some columns of a larger one full of NaN, which no kernel may read into a result or overwrite."""

    def __init__(self, device, dtype, tiles=None):
        super().__init__(device, dtype, "auto", reference, tiles or self_check.sound_tiles(device, dtype))
        self._margins = []

    def empty(self, rows, columns, *, precise=False):
        whole = super().empty(rows + 2, 3 * columns, precise=precise).fill_(torch.nan)
        self._margins += [whole[0], whole[-1], whole[:, :columns], whole[:, 2 * columns :]]
        return whole[1:-1, columns : 2 * columns]

    def assert_margins_are_whole(self):
        assert all(margin.isnan().all() for margin in self._margins)


def check(device, dtype, case, tolerance=None):
    backend = Poisoned(device, dtype)
    check_case(repr(case), case, backend, tolerance or TOLERANCES[dtype])
    backend.assert_margins_are_whole()


GROUPS = Router(sigmoid=True, scale=2.5, groups=3, top_groups=2)
IN_EVERY_TYPE = [
    LinearCase(19, 70, 100, Activation.SILU, gated=True, has_bias=True),
    ByHeadCase(7, 3, 10, 36),
    MixtureCase(6, 5, 2, 40, 20),
    NormCase(6, 20, runs=3, centered=True),
    AttentionCase(6, 9, 36),
]
CASES = [
    *(LinearCase(6, 33, 16, activation, has_bias=True) for activation in Activation),
    LinearCase(70, 17, 1, precise=True),
    MixtureCase(6, 9, 3, 24, 20, GROUPS, has_biases=True, limit=1.5),
    MixtureCase(70, 2, 1, 16, 16, Router(normalise=False)),
    NormCase(6, 1100),
    AttentionCase(25, 0, 20, turned=6, bias=True, sinks=True),
    AttentionCase(6, 509, 16, heads=2, group=1, offset=0, turned=0, softcap=2.0, bias=True, relative=True),
    AttentionCase(6, 8200, 16, heads=2, group=4, offset=1, window=70),
    AttentionCase(6, 20, 48, latent=True, heads=19),
    AttentionCase(6, 20, 128, kv_dtype="float16"),
]
LARGE_CASES = [
    LinearCase(700, 4100, 2880, Activation.GELU_TANH, gated=True),
    LinearCase(200, 1000, 14336),
    MixtureCase(1500, 48, 8, 256, 192, GROUPS, has_biases=True),
    NormCase(300, 7168),
    AttentionCase(300, 17000, 128, heads=8, group=4, offset=0, turned=128),
    AttentionCase(150, 9000, 64, heads=16, group=8, offset=0, window=128, sinks=True),
    AttentionCase(70, 1000, 256, softcap=50.0),
    AttentionCase(70, 1000, 512),
    AttentionCase(20, 1000, 576, latent=True, heads=128, turned=64),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("case", IN_EVERY_TYPE, ids=lambda case: type(case).__name__)
def test_a_kernel_matches_its_reference_in_every_type(device, dtype, case):
    check(device, dtype, case)


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_every_option_matches_its_reference(device, case):
    is_narrow = getattr(case, "kv_dtype", None)
    check(device, torch.float32, case, TOLERANCES[torch.float16] if is_narrow else None)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", LARGE_CASES, ids=range(len(LARGE_CASES)))
def test_so_do_the_sizes_of_published_models(device, dtype, case):
    check(device, dtype, case)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [16, 32, 48, 64, 80, 96, 112, 160, 192, 320])
@pytest.mark.parametrize("options", [{}, {"latent": True}, {"softcap": 3.0}, {"bias": True, "relative": True}], ids=str)
def test_so_does_attention_at_every_size_of_head(device, dim, options):
    """Each is a binary of its own, and the assembler has miscompiled some."""
    check(device, torch.bfloat16, AttentionCase(40, 600, dim, **options))


def test_a_split_that_comes_round_again_is_summed_once(device):
    case, oracle = AttentionCase(1, 8200, 16, heads=1, group=1, offset=0), self_check.oracle()
    backend = Poisoned(device, torch.float16)
    np.testing.assert_allclose(backend.download(case(backend, WHOLE)), case(oracle, WHOLE), atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_every_tile_of_the_matmul_is_right(device, dtype):
    class Fixed(Tiles):
        def matmul(self, *_):
            return tile

    case, tiles = LinearCase(35, 70, 300, gated=True, precise=True), Tiles.of(device)
    for tile in tiles.every_matmul(dtype.itemsize):
        backend = Poisoned(device, dtype, Fixed(tiles.multiprocessors, tiles.shared_bytes))
        expected = case(self_check.oracle(), WHOLE)
        np.testing.assert_allclose(backend.download(case(backend, WHOLE)), expected, atol=1e-4, err_msg=str(tile))
        backend.assert_margins_are_whole()


@pytest.mark.parametrize("latent", [False, True])
@pytest.mark.parametrize("poison", [torch.nan, 1e6], ids=["NaN", "too large for float16"])
def test_a_bad_token_spoils_the_rows_that_see_it_and_no_other(device, latent, poison):
    backend = Poisoned(device, torch.float32)
    rows = AttentionMetadata.causal(np.int32([0, 1, 2, 3, 0]), np.int32([0, 4, 5]), np.int32([[1], [0]]))
    view = backend.cache(CacheLayout(1, 1, 16, latent), 2, "float16").view(rows)
    qkv, out = backend.empty(5, 32 if latent else 48).fill_(1), backend.empty(5, 16)
    qkv[2, -1] = poison
    view.store(0, qkv, None)
    view.attend(0, out, qkv[:, :16], AttentionParams(1, 0, 1.0))
    assert out.isnan().any(1).tolist() == [False, False, True, True, False]


@pytest.mark.parametrize("router", [Router(), GROUPS])
def test_of_equal_experts_the_first_wins_and_a_nan_reaches_the_weights(device, router):
    logits = torch.tensor([[0.0] * 9, [1.0, 2, 2, 2, 2, 1, 2, 0, 2], [0.0] * 8 + [torch.nan], [torch.nan] * 9])
    routing = Poisoned(device, torch.float32).router(router, 3)(logits.to(device))
    weights, chosen = expert_chooser(router, 3, torch.from_numpy)(logits)
    torch.testing.assert_close(routing.weights.cpu(), weights, equal_nan=True)
    assert routing.experts[:2].tolist() == chosen[:2].tolist()
    assert all(len(set(row) & set(range(9))) == 3 for row in routing.experts.tolist())


def sampled(backend, logits, draws):
    backend.sample(tokens := backend.empty(1, len(draws), precise=True), logits, np.array(draws))
    return tokens[0].tolist()


@pytest.mark.parametrize("vocab_size", [7, 9000])
def test_the_sampler_draws_its_references_tokens(device, vocab_size):
    random, backend = np.random.default_rng(0), Poisoned(device, torch.float32)
    logits = backend.empty(3, vocab_size)
    logits.copy_(torch.from_numpy(random.normal(0, 4, logits.shape)))
    logits[1] = logits[1].round()  # ties, which every filter keeps together
    logits[2, ::2] = -torch.inf
    filters = [(0.0, 0, 1.0, 0.0), (2.0, 0, 1.0, 0.0), (1.0, 5, 1.0, 0.0), (1.0, 0, 0.8, 0.0), (3.0, 0, 1.0, 0.2)]
    filters += [(1.3, vocab_size - 1, 0.9, 0.01), (1.0, 0, 0.0, 0.0), (1e-30, 0, 1.0, 0.0)]
    draws = [Draw(row, *each, random.random()) for each in filters for row in range(3)]
    draws += [Draw(2, 1.0, 3, 1.0, 0.0, uniform) for uniform in (0.0, 1 - 2**-53)]
    reference.sample(expected := np.empty(len(draws), np.float32), logits.cpu().numpy(), np.array(draws))
    assert sampled(backend, logits, draws) == expected.tolist()


def test_the_sampler_refuses_logits_that_are_not_finite(device):
    logits = torch.tensor([[0, torch.nan, 1], [0, torch.inf, 1], [-torch.inf] * 3], device=device)
    draws = [Draw(row, temperature, 2, 0.5, 0.0, 0.5) for row in range(3) for temperature in (0.0, 1.0)]
    assert sampled(Poisoned(device, torch.float32), logits, draws) == [-1] * 6


def test_the_self_check_finds_a_wrong_value_and_a_batchs_trace(device, monkeypatch):
    sound, case, backend = attention.attend, AttentionCase(6, 9, 16), Poisoned(device, torch.float32)
    faults = {
        "differs from its torch reference": lambda out: out[0, 0].add_(0.1),
        "other bits in another batch": lambda out: out.mul_(1 + len(out) * 1e-6),
    }
    for message, fault in faults.items():
        monkeypatch.setattr(attention, "attend", lambda out, *rest, fault=fault: (sound(out, *rest), fault(out)))
        with pytest.raises(KernelFault, match=message):
            check_case("attention", case, backend, TOLERANCES[torch.float32])


def test_tiles_that_round_differently_give_way_to_a_single_one(device, monkeypatch):
    def planted(out, x, first, up, epilogue, tile):
        out.fill_(tile.rows * differs)

    monkeypatch.setattr(self_check, "matmul", planted)
    for differs in (False, True):
        tiles = self_check.sound_tiles.__wrapped__(device, torch.bfloat16)
        assert tiles == replace(Tiles.of(device), single=differs)
        assert (tiles.matmul(1, 4096, 2) == tiles.matmul(2048, 64, 2)) == differs
