"""Greedy decoding and sampling with temperature, top-k, top-p and min-p. One program takes a row of logits.

A token's weight is its unnormalised probability as a fixed-point integer, so every sum is exact in any order. Nothing
is sorted: top-k and top-p each find their least logit by bisection.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tprank.kernels.triton.common import Pointer, Scalar, launch, padded

_ONE = tl.constexpr(2.0**40)
"""The likeliest token's weight. The sum of 2 ** 22 such weights fits in 63 bits."""

_BLOCK = 8192


def sample(logits: Tensor, draws: Tensor) -> Tensor:
    """A token for each of `draws` [D, 6], which has `Draw`'s fields in float64; -1 where the logits aren't finite."""
    tokens, vocabulary = logits.new_empty(len(draws), dtype=torch.int32), logits.shape[1]
    block = min(_BLOCK, padded(vocabulary))
    warps = max(4, block // 512)
    launch(_sample, (len(draws),), tokens, logits, draws, logits.stride(0), vocabulary, block=block, num_warps=warps)
    return tokens


@triton.jit
def _sample(
    tokens: Pointer, logits: Pointer, draws: Pointer, logits_stride: Scalar, vocabulary: Scalar, block: tl.constexpr
) -> None:
    draw = draws + 6 * tl.program_id(0)
    row = logits + tl.load(draw).to(tl.int64) * logits_stride
    temperature, top_k = tl.load(draw + 1).to(tl.float32), tl.load(draw + 2).to(tl.int64)
    top_p, min_p, uniform = tl.load(draw + 3), tl.load(draw + 4), tl.load(draw + 5)

    peak, token, floor = _extremes(row, vocabulary, block)
    if tl.abs(peak) == float("inf"):
        token = -1
    elif temperature > 0:
        if (top_k > 0) & (top_k < vocabulary):
            floor = _floor_of(row, vocabulary, floor, peak, top_k, None, block)
        if top_p < 1:
            needed = _share(_mass(row, vocabulary, floor, peak, temperature, 1, block), top_p)
            floor = _floor_of(row, vocabulary, floor, peak, needed, temperature, block)
        least_weight = (min_p * _ONE).to(tl.int64)
        point = _share(_mass(row, vocabulary, floor, peak, temperature, least_weight, block), uniform)

        # The token is the one at which the cumulative weight reaches the point.
        at = -block
        weights = tl.zeros((block,), tl.int64)
        while tl.sum(weights, 0) < point:
            point -= tl.sum(weights, 0)
            at += block
            weights = _kept_weights(_scores(row, vocabulary, at, block), floor, peak, temperature, least_weight)
        token = at + tl.sum((tl.cumsum(weights, 0) < point).to(tl.int32), 0)
    tl.store(tokens + tl.program_id(0), token)


@triton.jit
def _scores(row: Pointer, vocabulary: Scalar, at: Scalar, block: tl.constexpr) -> tl.tensor:
    ids = at + tl.arange(0, block)
    return tl.load(row + ids, ids < vocabulary, float("-inf"))


@triton.jit
def _extremes(row: Pointer, vocabulary: Scalar, block: tl.constexpr) -> tuple[Scalar, Scalar, Scalar]:
    """The largest logit, which is infinite if any is NaN; the first token that has it; and the least finite one."""
    peaks, starts = tl.full((block,), float("-inf"), tl.float32), tl.zeros((block,), tl.int32)
    lows = tl.full((block,), float("inf"), tl.float32)
    for at in range(0, vocabulary, block):
        scores = _scores(row, vocabulary, at, block)
        scores = tl.where(scores == scores, scores, float("inf"))
        starts = tl.where(scores > peaks, at, starts)
        peaks = tl.maximum(peaks, scores)
        lows = tl.where(scores > float("-inf"), tl.minimum(lows, scores), lows)
    peak = tl.max(peaks, 0)
    return peak, tl.min(tl.where(peaks == peak, starts + tl.arange(0, block), vocabulary), 0), tl.min(lows, 0)


@triton.jit
def _kept_weights(scores: tl.tensor, floor: Scalar, peak: Scalar, temperature: Scalar, least: Scalar) -> tl.tensor:
    weights = (tl.exp((scores - peak) / temperature) * _ONE).to(tl.int64)
    return tl.where((scores >= floor) & (weights >= least), weights, 0)


@triton.jit
def _mass(
    row: Pointer,
    vocabulary: Scalar,
    floor: Scalar,
    peak: Scalar,
    temperature: Scalar,
    least: Scalar,
    block: tl.constexpr,
) -> Scalar:
    total = tl.zeros((block,), tl.int64)
    for at in range(0, vocabulary, block):
        total += _kept_weights(_scores(row, vocabulary, at, block), floor, peak, temperature, least)
    return tl.sum(total, 0)


@triton.jit
def _share(mass: Scalar, share: Scalar) -> Scalar:
    """That share of a mass, rounded up: at least 1, and no more than the whole."""
    return tl.minimum(tl.maximum(tl.ceil(mass.to(tl.float64) * share).to(tl.int64), 1), mass)


@triton.jit
def _floor_of(
    row: Pointer,
    vocabulary: Scalar,
    low: Scalar,
    peak: Scalar,
    needed: Scalar,
    temperature: Scalar,
    block: tl.constexpr,
) -> Scalar:
    """The largest logit, from `low` up, such that the tokens which reach it have the `needed` weight.

    Without a temperature each token weighs 1. Both bounds are logits of the row, so each pass narrows them.
    """
    high = peak
    while low < high:
        middle = low * 0.5 + high * 0.5
        middle = tl.where((low < middle) & (middle <= high), middle, high)
        total = tl.zeros((block,), tl.int64)
        above, below = tl.full((block,), float("inf"), tl.float32), tl.full((block,), float("-inf"), tl.float32)
        for at in range(0, vocabulary, block):
            scores = _scores(row, vocabulary, at, block)
            if temperature is None:
                total += (scores >= middle).to(tl.int64)
            else:
                total += _kept_weights(scores, middle, peak, temperature, 1)
            above = tl.where(scores >= middle, tl.minimum(above, scores), above)
            below = tl.where(scores < middle, tl.maximum(below, scores), below)
        if tl.sum(total, 0) >= needed:
            low = tl.min(above, 0)
        else:
            high = tl.max(below, 0)
    return low
