"""Paged attention, with one order of summation for prompts and for decode steps.

A program takes a tile of one sequence's queries and one split of its keys, and runs the online softmax over them in
blocks that begin at fixed positions. A block that a query doesn't see leaves its sums exactly as they were, so its
neighbours in the tile can't change its bits. A second kernel merges each query's splits, oldest first.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tprank.kernels.triton.common import (
    ALL_REGISTERS,
    Pointer,
    Scalar,
    blocks,
    convert,
    dot,
    launch,
    padded,
    store,
    tanh,
)
from tprank.kernels.triton.paging import (
    END_QUERY,
    FIRST_ITEM,
    FIRST_QUERY,
    FIRST_ROW,
    ITEM_COUNT,
    PAGE,
    POSITION,
    REACH,
    RECORD,
    ROW_COUNT,
    SEGMENT,
    SPLIT,
    SPLITS,
    TABLE,
)

_NO_SCORE = tl.constexpr(-1e30)
"""The peak before any key is seen. It is finite, so that the difference of two peaks is never NaN."""

_LOG2_E = tl.constexpr(math.log2(math.e))
"""Scores are in units of log 2, since a power of two is one instruction and a power of e is five."""

_MERGED_VALUES = 1024


class Tile(NamedTuple):
    """One program's part of attention. It decides the order of the sums, so it follows from the model alone."""

    queries: int
    keys: int
    warps: int
    stages: int


class Heads(NamedTuple):
    """Which KV head each of a rank's query heads reads."""

    kv_heads: int
    group: int  # query head h reads KV head (h + offset) // group
    offset: int
    readers: int  # the most of this rank's query heads that read one KV head


class Scoring(NamedTuple):
    """How a query's products with the keys become scores, as `AttentionParams` describes it."""

    scale: float
    window: int
    softcap: float
    bias: Tensor | None
    origin: int | None
    sinks: Tensor | None


def attend(
    out: Tensor, queries: Tensor, cache: Tensor, step: Tensor, heads: Heads, scoring: Scoring, tile: Tile, programs: int
) -> None:
    """`CacheView.attend` on one layer's cache [slots, heads, dim]. So many `programs` share a KV head's work items."""
    _, cache_heads, dim = cache.shape
    rows, query_heads = len(queries), queries.shape[1] // dim
    sums = torch.empty((rows, query_heads, SPLITS.value, dim), dtype=torch.float32, device=out.device)
    peaks_and_totals = sums.new_empty((rows, query_heads, SPLITS.value, 2))
    main = padded(dim // 2 + 1, 16)  # a head is cut in two powers of two: a latent of 576 would be padded to 1,024
    bias = scoring.bias
    launch(
        _attend,
        (programs, heads.kv_heads),
        *(sums, peaks_and_totals, queries, cache, step, bias),
        *(queries.stride(0) // dim, query_heads, cache_heads, heads.group, heads.offset, heads.readers),
        *(scoring.scale * _LOG2_E.value, scoring.window, scoring.softcap * _LOG2_E.value),
        *(0 if bias is None else bias.stride(0), scoring.origin or 0),
        dim=dim,
        main=main,
        rest=padded(dim - main, 16) if dim > main else 0,
        is_latent=cache_heads == heads.kv_heads,
        is_capped=bool(scoring.softcap),
        is_relative=scoring.origin is not None,
        block_queries=tile.queries,
        block_keys=tile.keys,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=ALL_REGISTERS,
    )
    block_dim = padded(dim)
    block_heads = max(1, _MERGED_VALUES // block_dim)
    launch(
        _merge,
        (blocks(rows * query_heads, block_heads),),
        *(out, sums, peaks_and_totals, step, scoring.sinks, out.stride(0), query_heads, scoring.window),
        dim=dim,
        block_heads=block_heads,
        block_dim=block_dim,
    )


@triton.jit(
    do_not_specialize=[
        *("queries", "bias", "row_heads", "query_heads", "cache_heads", "group", "offset", "readers"),
        *("window", "bias_stride", "origin"),
    ]
)
def _attend(
    sums: Pointer,
    peaks_and_totals: Pointer,
    queries: Pointer,
    cache: Pointer,
    step: Pointer,
    bias: Pointer,
    row_heads: Scalar,
    query_heads: Scalar,
    cache_heads: Scalar,
    group: Scalar,
    offset: Scalar,
    readers: Scalar,
    scale: Scalar,
    window: Scalar,
    softcap: Scalar,
    bias_stride: Scalar,
    origin: Scalar,
    dim: tl.constexpr,
    main: tl.constexpr,
    rest: tl.constexpr,
    is_latent: tl.constexpr,
    is_capped: tl.constexpr,
    is_relative: tl.constexpr,
    block_queries: tl.constexpr,
    block_keys: tl.constexpr,
) -> None:
    kv_head = tl.program_id(1)
    to_values = 0 if is_latent else cache_heads // 2 * dim
    for number in range(tl.program_id(0), tl.load(step + ITEM_COUNT), tl.num_programs(0)):
        item = step + tl.load(step + FIRST_ITEM) + number * RECORD
        first_row, split = tl.load(item + FIRST_ROW), tl.load(item + SPLIT)
        places = tl.load(item + FIRST_QUERY) + tl.arange(0, block_queries)
        rows = first_row + places // readers
        heads = tl.maximum(kv_head * group - offset, 0) + places % readers
        is_query = (places < tl.load(item + END_QUERY)) & (heads < query_heads) & ((heads + offset) // group == kv_head)

        table = step + tl.load(step + (1 + first_row) * RECORD + TABLE)
        reach = tl.load(step + (1 + rows) * RECORD + REACH, is_query, -1)
        oldest = _oldest(reach, window)
        last_key = tl.max(reach, 0)
        first_key = tl.min(tl.where(is_query, oldest, last_key + 1), 0)

        query_starts = queries + tl.where(is_query, rows * row_heads + heads, 0).to(tl.int64) * dim
        if dim % 8 == 0:
            query_starts = tl.multiple_of(query_starts, 16)
        query = _load_part(query_starts, 0, main, dim, queries)
        result = tl.zeros((block_queries, main), tl.float32)
        if rest:
            query_rest = _load_part(query_starts, main, rest, dim, queries)
            result_rest = tl.zeros((block_queries, rest), tl.float32)
        peak, total = tl.full((block_queries,), _NO_SCORE, tl.float32), tl.zeros((block_queries,), tl.float32)

        start = _keys_before(first_key, split) // block_keys * block_keys
        for at in range(start, _keys_before(last_key + 1, split), block_keys):
            keys = (at // SEGMENT * SPLITS + split) * SEGMENT + at % SEGMENT.value + tl.arange(0, block_keys)
            read = tl.minimum(tl.maximum(keys, first_key), last_key).to(tl.uint32)  # other slots may hold anything
            slots = tl.load(table + read // PAGE) * PAGE + (read % PAGE).to(tl.int32)
            key_starts = cache + kv_head * dim + slots.to(tl.int64) * (cache_heads * dim)
            key = _load_part(key_starts, 0, main, dim, queries)
            scores = dot(query, tl.trans(key), tl.zeros((block_queries, block_keys), tl.float32))
            if rest:
                key_rest = _load_part(key_starts, main, rest, dim, queries)
                scores = dot(query_rest, tl.trans(key_rest), scores)

            scores *= scale
            is_seen = (oldest[:, None] <= keys[None, :]) & (keys[None, :] <= reach[:, None])
            if is_capped:
                scores = softcap * tanh(scores / softcap)
            if bias is not None:
                biases = bias + heads.to(tl.int64) * bias_stride
                if is_relative:
                    biases += origin - tl.load(step + (1 + rows) * RECORD + POSITION, is_query, 0)
                scores += tl.load(biases[:, None] + keys[None, :], is_seen, 0.0).to(tl.float32) * _LOG2_E
            scores = tl.where(is_seen, scores, float("-inf"))

            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * shrink + tl.sum(weights, 1)
            weights = convert(weights, query.dtype)
            value = _finite(key) if is_latent else _load_part(key_starts + to_values, 0, main, dim, queries)
            result = dot(weights, value, result * shrink[:, None])
            if rest:
                if is_latent:
                    value_rest = _finite(key_rest)
                else:
                    value_rest = _load_part(key_starts + to_values, main, rest, dim, queries)
                result_rest = dot(weights, value_rest, result_rest * shrink[:, None])

        entries = (rows.to(tl.int64) * query_heads + heads) * SPLITS + split
        tl.store(peaks_and_totals + 2 * entries, peak, is_query)
        tl.store(peaks_and_totals + 2 * entries + 1, total, is_query)
        _store_part(sums + entries * dim, result, is_query, 0, dim)
        if rest:
            _store_part(sums + entries * dim, result_rest, is_query, main, dim)


@triton.jit(do_not_specialize=["query_heads", "window"])
def _merge(
    out: Pointer,
    sums: Pointer,
    peaks_and_totals: Pointer,
    step: Pointer,
    sinks: Pointer,
    out_stride: Scalar,
    query_heads: Scalar,
    window: Scalar,
    dim: tl.constexpr,
    block_heads: tl.constexpr,
    block_dim: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * block_heads + tl.arange(0, block_heads)[:, None]
    rows, heads, dims = numbers // query_heads, numbers % query_heads, tl.arange(0, block_dim)[None, :]
    is_head = rows < tl.load(step + ROW_COUNT)
    reach = tl.load(step + (1 + rows) * RECORD + REACH, is_head, 0)
    first_segments = _oldest(reach, window) // SEGMENT
    splits = tl.where(is_head, tl.minimum(reach // SEGMENT + 1 - first_segments, SPLITS), 0)

    peak, total = tl.full((block_heads, 1), _NO_SCORE, tl.float32), tl.zeros((block_heads, 1), tl.float32)
    if sinks is not None:
        peak, total = tl.load(sinks + heads).to(tl.float32) * _LOG2_E, total + 1
    result = tl.zeros((block_heads, block_dim), tl.float32)
    for place in range(tl.max(splits)):
        entries, is_split = numbers.to(tl.int64) * SPLITS + (first_segments + place) % SPLITS, place < splits
        own_peak = tl.load(peaks_and_totals + 2 * entries, is_split, _NO_SCORE)
        own_total = tl.load(peaks_and_totals + 2 * entries + 1, is_split, 0.0)
        own_sums = tl.load(sums + entries * dim + dims, is_split & (dims < dim), 0.0)
        new_peak = tl.maximum(peak, own_peak)
        shrink, own_shrink = tl.exp2(peak - new_peak), tl.exp2(own_peak - new_peak)
        peak, total = new_peak, total * shrink + own_total * own_shrink
        result = result * shrink + own_sums * own_shrink
    store(out + rows.to(tl.int64) * out_stride + heads * dim + dims, result / total, is_head & (dims < dim))


@triton.jit
def _oldest(reach: tl.tensor, window: Scalar) -> tl.tensor:
    return tl.where(window > 0, tl.maximum(reach + 1 - window, 0), 0)


@triton.jit
def _keys_before(position: Scalar, split: Scalar) -> Scalar:
    """How many of a split's keys lie before this position."""
    in_last_round = position % (SEGMENT * SPLITS) - split * SEGMENT
    return position // (SEGMENT * SPLITS) * SEGMENT + tl.minimum(tl.maximum(in_last_round, 0), SEGMENT)


@triton.jit
def _load_part(
    starts: tl.tensor, first: tl.constexpr, size: tl.constexpr, dim: tl.constexpr, like: Pointer
) -> tl.tensor:
    """Dimensions first:first + size of the vectors at `starts`, in the type that `like` points to."""
    dims = first + tl.arange(0, size)[None, :]
    part = tl.load(starts[:, None] + dims) if first + size <= dim else tl.load(starts[:, None] + dims, dims < dim, 0.0)
    return convert(part, like.dtype.element_ty)


@triton.jit
def _store_part(
    starts: tl.tensor, part: tl.tensor, is_vector: tl.tensor, first: tl.constexpr, dim: tl.constexpr
) -> None:
    dims = first + tl.arange(0, part.shape[1])[None, :]
    tl.store(starts[:, None] + dims, part, is_vector[:, None] & (dims < dim))


@triton.jit
def _finite(latents: tl.tensor) -> tl.tensor:
    """Latents as values. A NaN has spoilt the scores of the rows that see it, and must spare the rest."""
    wide = latents.to(tl.float32)
    return tl.where(wide == wide, latents, tl.zeros_like(latents))
