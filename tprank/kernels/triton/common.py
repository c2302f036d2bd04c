"""What the Triton kernels share: their launch, rounding, the dot product and the activation functions."""

from typing import Any, TypeAlias

import numpy as np
import triton
import triton.language as tl

from tprank.kernels.interface import Activation

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
"""Whether TRITON_INTERPRET=1 has the kernels run in NumPy, on the CPU."""

ALL_REGISTERS = 255
"""Of a thread. Unless it is offered them all, the assembler may spill a few to fit one more program."""

_IDENTITY, _SILU, _GELU, _GELU_TANH, _RELU, _QUICK_GELU, _TANH, _SIGMOID, _RELU_SQUARED = (
    tl.constexpr(int(activation)) for activation in Activation
)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: object, **options: object) -> None:
    if not all(grid):
        return
    with np.errstate(all="ignore"):  # the interpreter would warn of every masked lane's infinity
        kernel[grid](*arguments, **options, enable_fp_fusion=False)


def padded(size: int, least: int = 1) -> int:
    """The power of two that holds so many items, as a block's sizes must be."""
    return max(least, 1 << (size - 1).bit_length())


def blocks(size: int, block: int) -> int:
    return -(-size // block)


@triton.jit
def convert(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """x in another float type, rounded to the nearest even value."""
    if x.dtype == dtype:
        result = x
    elif INTERPRETED and dtype == tl.bfloat16:  # the interpreter's own conversion truncates
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        result = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(tl.float32).to(dtype)
    return result


@triton.jit
def store(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, convert(x, pointers.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """total + a @ b in float32. Each result takes its products in the order of K."""
    if INTERPRETED:  # NumPy has no bfloat16, and its float32 sums depend on their place in the tile
        wide_a, wide_b = a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64)
        result = total + tl.dot(wide_a, wide_b, out_dtype=tl.float64).to(tl.float32)
    else:
        result = tl.dot(a, b, total, input_precision="ieee")
    return result


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 2 * sigmoid(2 * x) - 1


@triton.jit
def activate(x: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    """One of `Activation`'s functions. Each keeps a NaN."""
    if activation == _SILU:
        x = x * sigmoid(x)
    elif activation == _GELU:
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif activation == _GELU_TANH:
        x = x * sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif activation == _RELU:
        x = tl.where(x < 0, 0, x)
    elif activation == _QUICK_GELU:
        x = x * sigmoid(1.702 * x)
    elif activation == _TANH:
        x = tanh(x)
    elif activation == _SIGMOID:
        x = sigmoid(x)
    elif activation == _RELU_SQUARED:
        x = tl.where(x < 0, 0, x * x)
    else:
        tl.static_assert(activation == _IDENTITY)
    return x
