"""The format in which a matrix is held, given its checkpoint and `--weights`."""

from collections.abc import Sequence

from tprank.kernels.interface import STORAGE
from tprank.settings import Weights
from tprank.weights.formats.floats import FloatFormat
from tprank.weights.formats.integers import PublishedFormat, RoundedFormat
from tprank.weights.formats.interface import WeightFormat
from tprank.weights.formats.published import PublishedWeight
from tprank.weights.matrix import Matrix

FORMATS: dict[str, WeightFormat] = {
    **{name: FloatFormat(name) for name in STORAGE},
    "int8": RoundedFormat("int8", 8),
    "int4": RoundedFormat("int4", 4),
}
"""The formats that `--weights` can ask for."""


def format_of(matrix: Matrix, wanted: Weights) -> WeightFormat:
    """Published 4-bit codes are never rounded to 4 bits again, and delicate matrices keep at least 8."""
    weight = matrix.weight
    if matrix.precise and wanted not in STORAGE:
        return FORMATS.get(weight.dtype, FORMATS["float32"])
    if isinstance(weight, PublishedWeight) and wanted in ("auto", "int4"):
        return PublishedFormat(weight.dtype, 4, weight.span, b"" if weight.order is None else weight.order.tobytes())
    if wanted == "auto":
        return FORMATS[weight.dtype]
    return FORMATS["int8" if wanted == "int4" and matrix.delicate else wanted]


def common_format(matrices: Sequence[Matrix], wanted: Weights) -> WeightFormat | None:
    """The format in which one matmul can hold all the matrices, if any. Different float types meet in float32."""
    formats = {format_of(matrix, wanted) for matrix in matrices}
    if len(formats) == 1:
        return formats.pop()
    return FORMATS["float32"] if all(isinstance(each, FloatFormat) for each in formats) else None
