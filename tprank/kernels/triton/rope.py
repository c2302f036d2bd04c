"""Rotary position embeddings, and storing keys and values in the paged cache."""

import triton
import triton.language as tl
from torch import Tensor

from tprank.kernels.triton.common import Pointer, Scalar, blocks, convert, launch, padded, store
from tprank.kernels.triton.paging import RECORD, ROW_COUNT, SLOT

_BLOCK = 1024


def rotation(out: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> None:
    """out [T, 2 * F] = scale * (cosines, then sines) of positions [T] times frequencies [F]."""
    pairs = len(frequencies)
    total = len(positions) * pairs
    arguments = out, positions, frequencies, out.stride(0), total, float(scale)
    launch(_rotation, (blocks(total, 256),), *arguments, pairs=pairs, block=256)


def rotate_and_store(qkv: Tensor, rotation: Tensor | None, step: Tensor, cache: Tensor, kv_heads: int) -> None:
    """`CacheView.store` on one layer's cache [slots, heads, dim], which has the keys' heads and then any values'.

    `step` is what `paging.pack` gives. With no `kv_heads`, qkv is only queries.
    """
    _, cache_heads, dim = cache.shape
    has_values = 0 < kv_heads < cache_heads
    turned_heads, block_dim = qkv.shape[1] // dim - kv_heads * has_values, padded(dim)
    block_heads = max(1, _BLOCK // block_dim)
    launch(
        _rotate_and_store,
        (blocks(len(qkv) * turned_heads, block_heads),),
        *(qkv, rotation, step, cache, qkv.stride(0), 0 if rotation is None else rotation.stride(0)),
        *(turned_heads, kv_heads, cache_heads),
        dim=dim,
        pairs=0 if rotation is None else rotation.shape[1] // 2,
        has_values=has_values,
        block_heads=block_heads,
        block_dim=block_dim,
    )


@triton.jit(do_not_specialize=["total"])
def _rotation(
    out: Pointer,
    positions: Pointer,
    frequencies: Pointer,
    out_stride: Scalar,
    total: Scalar,
    scale: Scalar,
    pairs: tl.constexpr,
    block: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * block + tl.arange(0, block)
    rows, pair, is_angle = numbers // pairs, numbers % pairs, numbers < total
    angles = tl.load(positions + rows, is_angle, 0).to(tl.float32) * tl.load(frequencies + pair)
    tl.store(out + rows * out_stride + pair, tl.cos(angles) * scale, is_angle)
    tl.store(out + rows * out_stride + pairs + pair, tl.sin(angles) * scale, is_angle)


@triton.jit(do_not_specialize=["turned_heads", "kv_heads", "cache_heads"])
def _rotate_and_store(
    qkv: Pointer,
    rotation: Pointer,
    step: Pointer,
    cache: Pointer,
    qkv_stride: Scalar,
    rotation_stride: Scalar,
    turned_heads: Scalar,
    kv_heads: Scalar,
    cache_heads: Scalar,
    dim: tl.constexpr,
    pairs: tl.constexpr,
    has_values: tl.constexpr,
    block_heads: tl.constexpr,
    block_dim: tl.constexpr,
) -> None:
    numbers = tl.program_id(0) * block_heads + tl.arange(0, block_heads)[:, None]
    rows, heads, dims = numbers // turned_heads, numbers % turned_heads, tl.arange(0, block_dim)[None, :]
    is_head = rows < tl.load(step + ROW_COUNT)
    is_own = is_head & (dims < dim)
    own = qkv + rows.to(tl.int64) * qkv_stride + heads * dim + dims
    vectors = tl.load(own, is_own, 0.0).to(tl.float32)
    if pairs:
        turns, is_first = dims < 2 * pairs, dims < pairs
        partners = tl.load(own + tl.where(is_first, pairs, -pairs), is_own & turns, 0.0).to(tl.float32)
        angle = rotation + rows * rotation_stride + tl.where(is_first, dims, dims - pairs)
        cosines, sines = tl.load(angle, is_head & turns, 1.0), tl.load(angle + pairs, is_head & turns, 0.0)
        vectors = vectors * cosines + partners * tl.where(is_first, -sines, sines)
        tl.debug_barrier()  # another thread's partner is about to be overwritten
        store(own, vectors, is_own)

    # A key or value that the cache can't hold becomes a NaN key, which spoils the rows that see it. Its value becomes
    # 0: the earlier rows of a tile multiply it by 0, and may be another request's cached prefix.
    kv_head = heads - (turned_heads - kv_heads)
    is_kept = is_own & (kv_head >= 0)
    slot = tl.load(step + (1 + rows) * RECORD + SLOT, is_head, 0).to(tl.int64)
    entry = cache + (slot * cache_heads + kv_head) * dim + dims
    is_sound = _fits(vectors, cache.dtype.element_ty)
    if has_values:
        values = tl.load(own + kv_heads * dim, is_kept, 0.0).to(tl.float32)
        is_sound &= _fits(values, cache.dtype.element_ty)
        store(entry + kv_heads * dim, tl.where(is_sound, values, 0), is_kept)
    store(entry, tl.where(is_sound, vectors, float("nan")), is_kept)


@triton.jit
def _fits(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return tl.abs(convert(x, dtype).to(tl.float32)) < float("inf")
