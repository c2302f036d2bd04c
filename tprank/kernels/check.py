"""A kernel set's test of itself at start-up: every kernel against its reference, on small ragged shapes.

A set may first meet its processor, or its compiler, on a user's machine.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from tprank.batch import Ints
from tprank.kernels import reference
from tprank.kernels.codes import Codes
from tprank.kernels.interface import GROUP, PANEL, STORAGE, Activation, Kernels, Stored
from tprank.kernels.tensors import as_array, widen

TOLERANCE = 1e-4


def faulty_kernel(kernels: Kernels) -> str | None:
    """The name of a kernel that leaves other values in its arguments than its reference does, if there is one."""
    for name, arguments in _calls():
        results = []
        for implementation in (kernels, reference):
            copies = [value.copy() if isinstance(value, np.ndarray) else value for value in arguments]
            getattr(implementation, name)(*copies)
            results.append(np.concatenate([widen(value).ravel() for value in copies if isinstance(value, np.ndarray)]))
        if not (np.abs(results[0] - results[1]) <= TOLERANCE * (1 + np.abs(results[1]))).all():
            return name
    return None


def _calls() -> Iterator[tuple[str, list[Any]]]:
    rng = np.random.default_rng(0)

    def normal(*shape: int, dtype: str = "float32") -> Stored:
        return as_array(torch.from_numpy(rng.standard_normal(shape, np.float32)).to(getattr(torch, dtype)))

    def ints(*values: int) -> Ints:
        return np.array(values, np.int32)

    depth, groups, dim = 70, 3, 18
    for rows, dtype, activation in zip((1, 11, 7), STORAGE, list(Activation)[1:], strict=False):
        panels = normal(4, depth, PANEL, dtype=dtype)
        yield "matmul", [normal(rows, 21), normal(rows, depth) / 8, panels, normal(4 * PANEL), activation, True, True]

        cache = [normal(1, 2, dim, PANEL, dtype=dtype), normal(1, 2, PANEL, 2 * PANEL, dtype=dtype)]
        positions, sequences = ints(*range(14, 14 + rows)), ints(*[0] * rows)
        yield "rotate_and_store", [normal(rows, 4 * dim), normal(rows, dim), positions, *cache]
        places = [positions, sequences, ints(1, 0)[None]]
        yield "attend", [normal(rows, 2 * dim), normal(rows, 2 * dim), *cache, *places, 2, 0, 0.3, 0]
        adjustments = [2.0, normal(2, 50), positions]
        yield "attend", [normal(rows, 2 * dim), normal(rows, 2 * dim), *cache, *places, 2, 0, 0.3, 0, *adjustments]

    for nibbles in (False, True):
        codes = rng.integers(256, size=(4, groups * (4 if nibbles else 8), PANEL, 4), dtype=np.uint8)
        scales = (normal(4, groups, PANEL) / 500).astype(np.float16)
        zeros = rng.integers(256, size=scales.shape, dtype=np.uint8) if nibbles else None
        weights = [codes if nibbles else codes.view(np.int8), scales, zeros, 1, None, None]
        for rows in (1, 11):
            yield "matmul_quantised", [normal(rows, 53), normal(rows, depth), *weights, Activation.RELU, False, False]
        out = Codes.empty(3, groups, nibbles=nibbles)
        yield "quantise", [out.values, out.scales, out.zeros, normal(3, groups * GROUP), normal(groups * GROUP) ** 2]

    yield "norm", [normal(2, depth), normal(2, depth), normal(depth), normal(depth), 1e-5, True]
    yield "rotation", [normal(2, dim), ints(1, 77), normal(dim // 2), 1.0]
