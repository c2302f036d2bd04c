"""Start-up's check of the Triton kernels. They meet each kind of GPU, and each Triton, on a user's machine."""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import triton

from tprank.backends.interface import AttentionKind
from tprank.backends.torch.backend import TorchBackend
from tprank.backends.triton.backend import TritonBackend
from tprank.backends.triton.cases import WHOLE, AttentionCase, ByHeadCase, Case, LinearCase, MixtureCase, NormCase
from tprank.backends.triton.tiles import Tiles
from tprank.batch import Draw, Floats
from tprank.kernels import reference
from tprank.kernels.interface import Activation, Router
from tprank.kernels.reference import relative_error
from tprank.kernels.triton.matmul import Epilogue, Operand, matmul

TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.005, torch.bfloat16: 0.04}
"""The most `relative_error` from the float32 reference, by the narrowest type that a case's values pass through."""


class KernelFault(Exception):
    """What is wrong with the kernels on this device."""


class Needs(NamedTuple):
    """What of a model decides which binaries it runs."""

    dtype: torch.dtype
    kv_dtype: str
    attentions: frozenset[AttentionKind]
    has_experts: bool
    vocab_size: int


class Checked(NamedTuple):
    tiles: Tiles
    digest: str  # of the results, the GPU's generation and Triton's version: equal where results round alike


@cache
def check(device: torch.device, needs: Needs) -> Checked:
    """Raises KernelFault unless each kernel matches its reference, and gives a row the same bits in any batch."""
    tiles = sound_tiles(device, needs.dtype)
    backend = TritonBackend(device, needs.dtype, "auto", reference, tiles)
    tolerance = max(TOLERANCES[needs.dtype], TOLERANCES[getattr(torch, needs.kv_dtype)])
    generation = torch.cuda.get_device_capability(device) if device.type == "cuda" else "interpreted"
    digest = hashlib.sha256(repr((generation, triton.__version__, tiles.single)).encode())
    for name, case in _cases(needs):
        digest.update(check_case(name, case, backend, tolerance).tobytes())
    _check_sampling(backend, needs.vocab_size)
    return Checked(tiles, digest.hexdigest())


def oracle() -> TorchBackend:
    return TorchBackend(torch.device("cpu"), torch.float32, "auto", reference)


def check_case(name: str, case: Case, backend: TritonBackend, tolerance: float) -> Floats:
    """The case's result, once it is shown to be right."""
    actual = backend.download(case(backend, WHOLE))
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):  # oneDNN may multiply float32 in bfloat16
        error = relative_error(actual, case(oracle(), WHOLE).numpy())
    if error > tolerance:
        raise KernelFault(f"{name} differs from its torch reference by {error:.2g} of its size")
    if not np.array_equal(backend.download(case(backend, slice(2, 3))), actual[2:3]):
        raise KernelFault(f"{name} gives a row other bits in another batch")
    return actual


def _cases(needs: Needs) -> Iterator[tuple[str, Case]]:
    yield "the matmul", LinearCase(11, 80, 336, precise=True)
    yield "the gated matmul", LinearCase(11, 80, 336, Activation.SILU, gated=True)
    yield "the norm", NormCase(9, 128, runs=3, centered=True)
    for kind in sorted(needs.attentions):  # the model's very binaries, since an assembler may miscompile just one
        case = AttentionCase(
            *(14, 505, kind.dim, kind.latent),
            softcap=3.0 if kind.is_capped else 0.0,
            bias=kind.has_bias,
            relative=kind.is_relative,
            sinks=kind.has_sinks,
            kv_dtype=needs.kv_dtype,
        )
        yield f"attention with heads of {kind.dim}", case
        if kind.latent:
            yield "the matmul by head", ByHeadCase(7, 3, 48, 32)
        else:
            yield "attention with a window", replace(case, window=70)
    if needs.has_experts:
        yield "the mixture", MixtureCase(7, 6, 2, 48, 32)
        grouped = Router(sigmoid=True, scale=2.5, groups=3, top_groups=2)
        yield "the mixture with groups", MixtureCase(7, 6, 2, 48, 32, grouped, has_biases=True, limit=1.5)


@cache
def sound_tiles(device: torch.device, dtype: torch.dtype) -> Tiles:
    """All of the matmul's tiles if they give the same float32 bits on this device, and otherwise a single one."""
    tiles = Tiles.of(device)
    in_use = {dtype, torch.float32}  # a router's weights may be float32
    return replace(tiles, single=not all(_round_alike(tiles, device, each) for each in in_use))


def _round_alike(tiles: Tiles, device: torch.device, dtype: torch.dtype) -> bool:
    random = torch.Generator().manual_seed(0)
    x, weights = (torch.randn((rows, 528), generator=random).to(device, dtype) for rows in (24, 48))
    results = []
    for tile in tiles.every_matmul(dtype.itemsize):
        results.append(x.new_empty((len(x), len(weights)), dtype=torch.float32))
        matmul(results[-1], x, Operand(weights), None, Epilogue(), tile)
    return all(torch.equal(result, results[0]) for result in results)


def _check_sampling(backend: TritonBackend, vocab_size: int) -> None:
    """Only a few tokens are likely, so that no rounding can sway a draw."""
    random = np.random.default_rng(0)
    logits = np.full((2, vocab_size), -50, np.float32)
    logits[:, random.integers(vocab_size, size=30)] = random.standard_normal((2, 30))
    filters = [(0.0, 0, 1.0, 0.0), (0.8, 0, 1.0, 0.0), (1.0, 9, 0.7, 0.0), (1.5, 0, 0.9, 0.3)]
    draws = np.array([Draw(row, *each, random.random()) for each in filters for row in range(2)])
    tokens, expected = backend.empty(1, len(draws), precise=True), np.empty(len(draws), np.float32)
    backend.sample(tokens, backend.upload(logits, precise=True), draws)
    reference.sample(expected, logits, draws)
    if not np.array_equal(backend.download(tokens)[0], expected):
        raise KernelFault("the sampler differs from its torch reference")
