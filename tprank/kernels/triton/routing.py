"""A mixture's routing: each row's experts, each expert's rows, and the weighted sum of their results."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tprank.kernels.interface import Router
from tprank.kernels.triton.common import Pointer, Scalar, blocks, launch, padded, sigmoid, store

_BLOCK = 1024


class ExpertLists(NamedTuple):
    """The visits that each expert gets. Visit t * k + j is row t's to its jth expert."""

    visits: Tensor  # [experts, T], ascending
    counts: Tensor  # [experts]


def route(logits: Tensor, router: Router, k: int, bias: Tensor | None, scales: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each row's weights and experts [T, k], as in `Kernels.route`. `bias` and `scales` are the router's own."""
    rows, experts = logits.shape
    weights, chosen = (logits.new_empty((rows, k), dtype=dtype) for dtype in (torch.float32, torch.int32))
    launch(
        _route,
        (rows,),
        *(weights, chosen, logits, bias, scales, logits.stride(0), float(router.scale)),
        experts=experts,
        k=k,
        uses_sigmoid=router.sigmoid,
        normalises=router.normalise,
        groups=router.groups,
        top_groups=router.top_groups,
        block_experts=padded(experts),
        block_groups=padded(router.groups),
        num_warps=1 if experts <= 512 else 8,
    )
    return weights, chosen


def list_visits(chosen: Tensor, experts: int) -> ExpertLists:
    lists = ExpertLists(chosen.new_empty((experts, len(chosen))), chosen.new_empty(experts))
    launch(_list_visits, (experts,), *lists, chosen, len(chosen), chosen.numel(), block=_BLOCK)
    return lists


def weighted_sum(out: Tensor, x: Tensor, weights: Tensor, y: Tensor | None) -> None:
    """out = y + each row's k rows of x [T * k, columns] times its weights [T, k], added in order."""
    rows, columns = out.shape
    strides = out.stride(0), x.stride(0), weights.stride(0), 0 if y is None else y.stride(0)
    block_columns = min(_BLOCK, padded(columns))
    block_rows = _BLOCK // block_columns
    launch(
        _weighted_sum,
        (blocks(rows, block_rows), blocks(columns, block_columns)),
        *(out, x, weights, y, *strides, rows, columns),
        k=weights.shape[1],
        block_rows=block_rows,
        block_columns=block_columns,
    )


@triton.jit(do_not_specialize=["weights", "chosen", "logits", "logits_stride"])
def _route(
    weights: Pointer,
    chosen: Pointer,
    logits: Pointer,
    bias: Pointer,
    scales: Pointer,
    logits_stride: Scalar,
    scale: Scalar,
    experts: tl.constexpr,
    k: tl.constexpr,
    uses_sigmoid: tl.constexpr,
    normalises: tl.constexpr,
    groups: tl.constexpr,
    top_groups: tl.constexpr,
    block_experts: tl.constexpr,
    block_groups: tl.constexpr,
) -> None:
    row, numbers = tl.program_id(0), tl.arange(0, block_experts)
    is_expert = numbers < experts
    merits = tl.load(logits + row * logits_stride + numbers, is_expert, float("-inf")).to(tl.float32)
    if uses_sigmoid:
        scores = sigmoid(merits)
        merits = scores
    else:
        scores = tl.exp(merits - tl.max(merits, 0))
        scores /= tl.sum(scores, 0)
    if bias is not None:
        merits = scores + tl.load(bias + numbers, is_expert, 0.0)
    merits = tl.where(merits == merits, merits, float("-inf"))  # even a row of NaN must name k experts

    is_open = is_expert
    if top_groups < groups:
        group_numbers = tl.arange(0, block_groups)
        is_member = (numbers // (experts // groups) == group_numbers[:, None]) & is_expert
        members = tl.where(is_member, merits, float("-inf"))
        best, where_best = tl.max(members, 1, return_indices=True)
        second = tl.max(tl.where(numbers == where_best[:, None], float("-inf"), members), 1)
        is_kept = _best(best + second, group_numbers < groups, top_groups)
        is_open = tl.max((is_member & is_kept[:, None]).to(tl.int32), 0) > 0
    is_chosen = _best(merits, is_open, k)

    kept = tl.where(is_chosen, scores, 0) + 0 * tl.sum(scores, 0)  # a NaN, chosen or not, reaches the weights
    if normalises:
        kept /= tl.sum(kept, 0) + 1e-20
    kept *= scale
    if scales is not None:
        kept *= tl.load(scales + numbers, is_expert, 0.0)
    places = row * k + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
    tl.store(weights + places, kept, is_chosen)
    tl.store(chosen + places, numbers, is_chosen)


@triton.jit
def _best(merits: tl.tensor, is_open: tl.tensor, count: tl.constexpr) -> tl.tensor:
    """Which are the `count` best of those that are open. Of equal ones the first wins."""
    numbers, is_left = tl.arange(0, merits.shape[0]), is_open
    for _ in range(count):
        best = tl.max(tl.where(is_left, merits, float("-inf")), 0)
        is_left &= numbers != tl.min(tl.where(is_left & (merits == best), numbers, merits.shape[0]), 0)
    return is_open ^ is_left


@triton.jit(do_not_specialize=["list_length", "total"])
def _list_visits(
    visits: Pointer, counts: Pointer, chosen: Pointer, list_length: Scalar, total: Scalar, block: tl.constexpr
) -> None:
    expert, count = tl.program_id(0), 0
    for at in range(0, total, block):
        numbers = at + tl.arange(0, block)
        is_own = tl.load(chosen + numbers, numbers < total, -1) == expert
        tl.store(visits + expert * list_length + count + tl.cumsum(is_own.to(tl.int32), 0) - 1, numbers, is_own)
        count += tl.sum(is_own.to(tl.int32), 0)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["height"])
def _weighted_sum(
    out: Pointer,
    x: Pointer,
    weights: Pointer,
    y: Pointer,
    out_stride: Scalar,
    x_stride: Scalar,
    weights_stride: Scalar,
    y_stride: Scalar,
    height: Scalar,
    width: Scalar,
    k: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * block_rows + tl.arange(0, block_rows)[:, None]
    columns = tl.program_id(1) * block_columns + tl.arange(0, block_columns)[None, :]
    is_value = (rows < height) & (columns < width)
    total = tl.zeros((block_rows, block_columns), tl.float32)
    for visit in tl.static_range(k):
        result = tl.load(x + (rows * k + visit) * x_stride + columns, is_value, 0.0).to(tl.float32)
        total += result * tl.load(weights + rows * weights_stride + visit, rows < height, 0.0).to(tl.float32)
    if y is not None:
        total += tl.load(y + rows * y_stride + columns, is_value, 0.0).to(tl.float32)
    store(out + rows * out_stride + columns, total, is_value)
