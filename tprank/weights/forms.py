"""The form in which a matrix is held: a float type, int8, int4, or its checkpoint's own "awq" or "gptq"."""

from collections.abc import Sequence

from tprank.kernels.interface import GROUP, STORAGE, groups_for
from tprank.settings import Weights
from tprank.weights.matrix import Matrix
from tprank.weights.published import PublishedWeight


def form_of(matrix: Matrix, wanted: Weights) -> str:
    """Published 4-bit codes are never rounded to 4 bits again, and delicate matrices keep at least 8."""
    if matrix.precise and wanted not in STORAGE:
        return matrix.weight.dtype if matrix.weight.dtype in STORAGE else "float32"
    if wanted == "auto" or (wanted == "int4" and isinstance(matrix.weight, PublishedWeight)):
        return matrix.weight.dtype
    return "int8" if wanted == "int4" and matrix.delicate else wanted


def shared_form(matrices: Sequence[Matrix], wanted: Weights) -> str | None:
    """The form in which one matmul can hold all of `matrices`, if any. Different float types meet in float32."""
    forms = {form_of(matrix, wanted) for matrix in matrices}
    if len(forms) > 1:
        return "float32" if forms <= STORAGE.keys() else None
    form = forms.pop()
    published = [matrix.weight for matrix in matrices if isinstance(matrix.weight, PublishedWeight)]
    orders = {None if weight.order is None else weight.order.tobytes() for weight in published if weight.dtype == form}
    return form if len(orders) <= 1 else None


def held_bytes(matrix: Matrix, form: str) -> int:
    if form in STORAGE:
        return matrix.outputs * matrix.inputs * STORAGE[form].itemsize
    groups = groups_for(matrix.inputs)
    if form == "int8":
        return matrix.outputs * groups * (GROUP + 2)
    span = matrix.weight.span if isinstance(matrix.weight, PublishedWeight) else 1
    return matrix.outputs * (groups * GROUP // 2 + -(-groups // span) * 3)
