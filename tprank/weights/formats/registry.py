"""The format in which a matrix is held, given its checkpoint and `--weights`."""

from collections.abc import Sequence

import numpy as np

from tprank.kernels.codes import Coding
from tprank.kernels.interface import STORAGE, WIDE_SPAN
from tprank.settings import Weights
from tprank.weights.formats.coded import PublishedFormat, RoundedFormat
from tprank.weights.formats.floats import FloatFormat
from tprank.weights.formats.ggml import HELD, GgmlFormat
from tprank.weights.formats.interface import WeightFormat
from tprank.weights.formats.published import PublishedWeight
from tprank.weights.matrix import Matrix

FORMATS: dict[str, WeightFormat] = {
    **{name: FloatFormat(name) for name in STORAGE},
    "int8": RoundedFormat("int8", Coding.INT8, WIDE_SPAN, STORAGE["bfloat16"]),
    "int4": RoundedFormat("int4", Coding.INT4, WIDE_SPAN, STORAGE["bfloat16"], factors=("grids",)),
}
"""The formats that `--weights` can ask for."""

TYPICAL: dict[str, WeightFormat] = {
    **FORMATS,
    "fp8": PublishedFormat("fp8", Coding.FP8, 4, STORAGE["float32"]),
    "mxfp4": PublishedFormat("mxfp4", Coding.FP4, 1, np.dtype(np.uint8)),
    "compressed-int8": PublishedFormat("compressed-int8", Coding.INT8, 4),
    **{name: PublishedFormat(name, Coding.INT4, 4, factors=("zeros",)) for name in ("awq", "gptq", "compressed-int4")},
    **{name: GgmlFormat.named(name) for name in HELD},
}
"""Every format by its name, as it is usually published: for estimates of sizes and speeds."""


def format_of(matrix: Matrix, wanted: Weights) -> WeightFormat:
    """Published codes are never rounded to as many bits again, and no matrix gets fewer than its `min_bits`."""
    weight = matrix.weight
    if matrix.precise and wanted not in STORAGE:
        return FORMATS.get(weight.dtype, FORMATS["float32"])
    if isinstance(weight, PublishedWeight) and keeps(weight.grid.coding, wanted, min_bits=matrix.min_bits):
        order = b"" if weight.order is None else weight.order.tobytes()
        return PublishedFormat(weight.dtype, weight.grid.coding, weight.span, weight.scale_type, order, weight.factors)
    in_blocks = matrix.blocks and GgmlFormat.of(matrix.blocks)
    if in_blocks and keeps(in_blocks.coding, wanted, min_bits=matrix.min_bits):
        return in_blocks
    if wanted == "auto":
        return FORMATS["float16" if matrix.blocks else weight.dtype]
    return FORMATS["int8" if wanted == "int4" and matrix.min_bits > 4 else wanted]


def keeps(coding: Coding, wanted: Weights, *, min_bits: int = 4) -> bool:
    """Whether `--weights wanted` leaves such published codes as they are."""
    if coding is Coding.INT8:
        return wanted in ("auto", "int8") or (wanted == "int4" and min_bits > 4)
    return wanted == "auto" or (wanted == "int4" and coding.bits == 4)


def common_format(matrices: Sequence[Matrix], wanted: Weights) -> WeightFormat | None:
    """The format in which one matmul can hold all the matrices, if any. Different float types meet in float32."""
    formats = {format_of(matrix, wanted) for matrix in matrices}
    if len(formats) == 1:
        return formats.pop()
    return FORMATS["float32"] if all(isinstance(each, FloatFormat) for each in formats) else None
