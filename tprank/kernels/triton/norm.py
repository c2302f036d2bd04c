"""RMS norm and layer norm, in float32."""

import triton
import triton.language as tl
from torch import Tensor

from tprank.kernels.triton.common import Pointer, Scalar, blocks, launch, padded, store

_LEAST_BLOCK = 1024
"""The values that a program takes at least: several runs, if they are as short as a head."""


def norm(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, epsilon: float, centered: bool) -> None:
    """RMS norm, or layer norm if `centered`, of each run of len(weight) columns. `out` may be `x`."""
    width = len(weight)
    runs_per_row, block_width = x.shape[1] // width, padded(width)
    runs, block_runs = len(x) * runs_per_row, max(1, _LEAST_BLOCK // block_width)
    launch(
        _norm,
        (blocks(runs, block_runs),),
        *(out, x, weight, bias, out.stride(0), x.stride(0), runs, runs_per_row, float(epsilon)),
        width=width,
        centered=centered,
        block_runs=block_runs,
        block_width=block_width,
        num_warps=min(16, max(4, block_width // 512)),
    )


@triton.jit(do_not_specialize=["out", "x", "out_stride", "x_stride", "runs", "runs_per_row"])
def _norm(
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    out_stride: Scalar,
    x_stride: Scalar,
    runs: Scalar,
    runs_per_row: Scalar,
    epsilon: Scalar,
    width: tl.constexpr,
    centered: tl.constexpr,
    block_runs: tl.constexpr,
    block_width: tl.constexpr,
) -> None:
    run = tl.program_id(0) * block_runs + tl.arange(0, block_runs)[:, None]
    places = tl.arange(0, block_width)[None, :]
    rows, columns = (run // runs_per_row).to(tl.int64), run % runs_per_row * width + places
    is_value = (run < runs) & (places < width)
    values = tl.load(x + rows * x_stride + columns, is_value, 0.0).to(tl.float32)
    gains = tl.load(weight + places, places < width, 0.0)
    if centered:
        values = tl.where(is_value, values - tl.sum(values, 1)[:, None] / width, 0)
    values *= 1 / tl.sqrt_rn(tl.sum(values * values, 1)[:, None] / width + epsilon) * gains
    if bias is not None:
        values += tl.load(bias + places, places < width, 0.0)
    store(out + rows * out_stride + columns, values, is_value)
