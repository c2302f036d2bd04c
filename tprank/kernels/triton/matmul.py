"""The matmul with its epilogue: plain, grouped by expert, or with a matrix for each head.

One program sums all of an output's K products, in order. The weights are the dot's first operand, so that the few rows
of a decode step take the tensor cores' narrow side. A tile's shape therefore changes the speed and not the bits, which
start-up checks on each GPU.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tprank.kernels.interface import Activation
from tprank.kernels.triton.common import (
    ALL_REGISTERS,
    Pointer,
    Scalar,
    activate,
    blocks,
    convert,
    dot,
    launch,
    padded,
    store,
)
from tprank.kernels.triton.routing import ExpertLists


class Tile(NamedTuple):
    """One program's part of a matmul."""

    outputs: int  # of the weights: a gated layer's tile has half of them from the gate, and half from the up
    rows: int
    inputs: int  # that it takes at a time
    warps: int
    stages: int  # of the pipeline of loads


class Epilogue(NamedTuple):
    activation: Activation = Activation.IDENTITY
    limit: float = 0.0  # of a clamped gate, as `ExpertRouting` describes it


class Operand(NamedTuple):
    """A layer's weights [N, K] and bias [N], or a stack of them with one for each expert or head."""

    weights: Tensor
    bias: Tensor | None = None


def matmul(
    out: Tensor,
    x: Tensor,
    first: Operand,
    up: Operand | None,
    epilogue: Epilogue,
    tile: Tile,
    experts: ExpertLists | None = None,
) -> None:
    """out = activation(first(x)), times up(x) if there is one.

    With `experts`, row v of `out` is that of visit v, and x has a row for each visit or for each token. A stack without
    them is of heads, and row t * heads + h of x and of `out` is head h's.
    """
    *stack, outputs, inputs = first.weights.shape
    heads = stack[0] if stack and experts is None else 1
    rows, block_outputs = len(out) // heads, tile.outputs // 2 if up else tile.outputs
    row_tiles = blocks(rows, tile.rows) if experts is None else min(rows, rows // tile.rows + stack[0])
    launch(
        _matmul,
        (row_tiles, blocks(outputs, block_outputs), heads),
        *(out, x, *first, *(up or (None, None)), *(experts or (None, None))),
        *(out.stride(0), x.stride(0), rows, outputs, inputs, epilogue.limit),
        0 if experts is None else experts.visits.shape[1],
        len(out) // len(x),
        experts=0 if experts is None else stack[0],
        block_experts=1 if experts is None else padded(stack[0]),
        activation=int(epilogue.activation),
        clamps=bool(epilogue.limit),
        block_outputs=block_outputs,
        block_rows=tile.rows,
        block_inputs=tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=ALL_REGISTERS,
    )


@triton.jit(do_not_specialize=["rows", "list_length", "visits_per_row"])
def _matmul(
    out: Pointer,
    x: Pointer,
    weights: Pointer,
    bias: Pointer,
    up_weights: Pointer,
    up_bias: Pointer,
    expert_visits: Pointer,
    expert_counts: Pointer,
    out_stride: Scalar,
    x_stride: Scalar,
    rows: Scalar,
    outputs: Scalar,
    inputs: Scalar,
    limit: Scalar,
    list_length: Scalar,
    visits_per_row: Scalar,
    experts: tl.constexpr,
    block_experts: tl.constexpr,
    activation: tl.constexpr,
    clamps: tl.constexpr,
    block_outputs: tl.constexpr,
    block_rows: tl.constexpr,
    block_inputs: tl.constexpr,
) -> None:
    if experts:  # each expert's visits fill tiles of their own, one expert after another
        numbers = tl.arange(0, block_experts)
        tiles = tl.cdiv(tl.load(expert_counts + numbers, numbers < experts, 0), block_rows)
        is_earlier = tl.cumsum(tiles, 0) <= tl.program_id(0)
        matrix = tl.sum(is_earlier.to(tl.int32), 0)
        if matrix >= experts:
            return
        places = (tl.program_id(0) - tl.sum(tl.where(is_earlier, tiles, 0), 0)) * block_rows + tl.arange(0, block_rows)
        is_row = places < tl.load(expert_counts + matrix)
        out_rows = tl.load(expert_visits + matrix * list_length + places, is_row, 0)
        x_rows = out_rows // visits_per_row
    else:
        matrix = tl.program_id(2)
        places = tl.program_id(0) * block_rows + tl.arange(0, block_rows)
        is_row = places < rows
        out_rows = places * tl.num_programs(2) + matrix
        x_rows = out_rows

    first_column = tl.program_id(1) * block_outputs
    columns = first_column + tl.arange(0, block_outputs)
    is_column = columns < outputs
    first_line = matrix.to(tl.int64) * outputs + first_column
    lines = tl.minimum(columns, outputs - 1) - first_column  # a column beyond the last repeats it, and is not stored
    depth = tl.arange(0, block_inputs)
    weight_offsets = lines[:, None] * inputs + depth[None, :]
    x_pointers = x + x_rows.to(tl.int64)[None, :] * x_stride + depth[:, None]

    total = tl.zeros((block_outputs, block_rows), tl.float32)
    ups = tl.zeros((block_outputs, block_rows), tl.float32)
    for at in range(0, inputs, block_inputs):
        is_input, start = depth < inputs - at, first_line * inputs + at
        factors = tl.load(x_pointers + at, is_input[:, None] & is_row[None, :], 0.0)
        factors = convert(factors, weights.dtype.element_ty)
        total = dot(tl.load(weights + start + weight_offsets, is_input[None, :], 0.0), factors, total)
        if up_weights is not None:
            ups = dot(tl.load(up_weights + start + weight_offsets, is_input[None, :], 0.0), factors, ups)

    if bias is not None:
        total += tl.load(bias + first_line + lines).to(tl.float32)[:, None]
    if up_bias is not None:
        ups += tl.load(up_bias + first_line + lines).to(tl.float32)[:, None]
    if clamps:
        total = tl.where(total > limit, limit, total)
        ups = tl.where(ups > limit, limit, tl.where(ups < -limit, -limit, ups)) + 1
    total = activate(total, activation)
    if up_weights is not None:
        total *= ups
    out_pointers = out + out_rows.to(tl.int64)[None, :] * out_stride + columns[:, None]
    store(out_pointers, total, is_column[:, None] & is_row[None, :])
