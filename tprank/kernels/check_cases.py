"""The calls of the self-check: every kernel, on small and ragged shapes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from tprank.batch import Ints
from tprank.kernels.codes import Codes, Coding
from tprank.kernels.dtypes import convert
from tprank.kernels.interface import (
    BLOCK,
    PANEL,
    STORAGE,
    WIDE_SPAN,
    Activation,
    CompressedPairs,
    ExpertRouting,
    QuantisedPanels,
    ScaledPages,
    Stored,
)


def check_cases() -> Iterator[tuple[str, list[Any]]]:
    """Each kernel's name, with its arguments."""
    rng = np.random.default_rng(0)

    def normal(*shape: int, dtype: str = "float32") -> Stored:
        return convert(rng.standard_normal(shape, np.float32), dtype)

    def ints(*values: int) -> Ints:
        return np.array(values, np.int32)

    depth, groups, dim = 70, 3, 18
    for rows, dtype, activation in zip((1, 11, 7), STORAGE, list(Activation)[1:], strict=False):
        panels = normal(4, depth, PANEL, dtype=dtype)
        yield "pack", [panels, normal(3, depth, dtype=dtype), ints(33, 34, 5)]
        operands, rest = [normal(rows, 21), normal(rows, depth) / 8], [normal(4 * PANEL), activation, True]
        if dtype != "bfloat16":
            yield "matmul", [*operands, panels, *rest]
        pairs = normal(4, depth // 2, 2 * PANEL, dtype="bfloat16").view(np.uint32)
        yield from (("matmul_bfloat16", [*operands, pairs, rounds, *rest]) for rounds in (False, True))
        table = pairs if dtype == "bfloat16" else panels
        yield "look_up", [normal(3, depth), ints(70, 2, 9), table, 7, 64]

        cache = [normal(1, 2, dim, PANEL, dtype=dtype), normal(1, 2, PANEL, 2 * PANEL, dtype=dtype)]
        positions, sequences = ints(*range(14, 14 + rows)), ints(*[0] * rows)
        yield "rotate_and_store", [normal(rows, 4 * dim), normal(rows, dim), positions, *cache]
        paging = [positions, sequences, ints(1, 0)[None]]
        yield "attend", [normal(rows, 2 * dim), normal(rows, 2 * dim), *cache, *paging, 2, 0, 0.3, 0]
        adjustments = [2.0, normal(2, 50), positions, None, 0]
        yield "attend", [normal(rows, 2 * dim), normal(rows, 2 * dim), *cache, *paging, 2, 0, 0.3, 0, *adjustments]
        far = [positions + 1020, sequences, ints(*[1, 0] * 33)[None]]
        yield "attend", [normal(rows, 2 * dim), normal(rows, 2 * dim), *cache, *far, 2, 0, 0.3, 0]

    pairs = normal(4, 4 * groups, 2 * PANEL, dtype="bfloat16").view(np.uint32)
    pairs[:, -1, 3] &= 0xFFFF00FF
    yield "compress", [pairs, np.zeros((5, 2), np.int32), np.zeros((9, 2), np.int32)]
    blocks = rng.integers(2**32, size=(2, 3 * groups, PANEL), dtype=np.uint32)
    held = CompressedPairs(blocks, ints(0x3800, 0, 0x3780, 0, 0, 1).reshape(3, 2), ints(200, 0x4000)[None])
    yield "matmul_bfloat16", [normal(2, 21), normal(2, 8 * groups), held, True, None, Activation.IDENTITY, False]
    yield "look_up", [normal(2, 8 * groups), ints(20, 1), held, 0, 21]

    scales = (normal(4, groups, PANEL) / 5000).astype(np.float16)
    small = rng.integers(-32, 32, size=(4, 2 * groups, PANEL), dtype=np.int8)
    sub_scales, sub_minima = small[:, :groups].copy(), small[:, groups:].copy()
    wide = {"scales": convert(normal(4, 1, PANEL) / 5000, "bfloat16"), "span": WIDE_SPAN, "rotated": True}
    grids = rng.integers(2**16, size=(4, 4, PANEL), dtype=np.uint16).view(np.int16) & ~8  # steps that can't overflow
    kinds: list[tuple[int, dict[str, Any]]] = [
        (8, {}),
        (6, {"sub_scales": small}),
        (5, {}),
        (5, {"minima": scales, "sub_scales": sub_scales, "sub_minima": sub_minima}),
        (4, {}),
        (4, {"zeros": sub_scales.view(np.uint8)}),
        (8, wide),
        (4, wide | {"grids": grids}),
    ]
    for bits, factors in kinds:
        codes = rng.integers(2**32, size=(4, 4 if "rotated" in factors else groups, bits, PANEL), dtype=np.uint32)
        quantised = QuantisedPanels(codes, scales)._replace(**factors)
        for rows in (1, 19):
            yield "matmul_quantised", [normal(rows, 53), normal(rows, depth), quantised, None, Activation.RELU, False]
        yield "look_up", [normal(3, depth), ints(70, 2, 9), quantised, 7, 64]
    for out in (Codes.empty(coding, 3, 2 * depth) for coding in (Coding.INT8, Coding.INT4)):
        yield "quantise", [out.values, out.scales, out.grids, normal(3, 2 * depth)]
    yield "hadamard", [normal(2, BLOCK), normal(2, BLOCK), True]

    yield "norm", [normal(2, depth), normal(2, depth), normal(depth), normal(depth), 1e-5, True]
    yield "norm", [normal(9, 5 * depth), normal(9, 5 * depth), normal(5 * depth), None, 1e-5, False]
    yield "scale_add", [normal(2, depth), normal(2, depth), 0.3, normal(2, depth)]
    samplings = [(0, 0, 1, 0), (0.7, 0, 1, 0), (1, 9, 0.7, 0), (1.5, 0, 0.9, 0.01)]
    draws = np.array([(row, *each, uniform) for each in samplings for row, uniform in enumerate((0.3, 0.8))])
    yield "sample", [normal(8), 4 * normal(2, 1100), draws]
    yield "take_rows", [normal(2, depth), normal(3, depth), ints(2, 0)]
    yield "log_softmax", [normal(1100), normal(1100)]
    yield "top_k", [ints(*range(9)), normal(1100).round(1)]
    yield "rotation", [normal(2, dim), ints(1, 77), normal(dim // 2), 1.0]

    visits = ExpertRouting(ints(*[0, 1, 1] * 22), ints(0, 9, 9, 21).reshape(2, 2), 1.0)
    grouped = [normal(4 * PANEL), Activation.QUICK_GELU, True, visits]
    pairs = rng.integers(2**16, size=(4, depth // 2, PANEL), dtype=np.uint16) & np.uint16(0xFEFE)
    of_blocks, plain = normal(4, 2, PANEL) / 500, [None, Activation.IDENTITY, False]
    for rounds in (False, True):
        yield "matmul_float8", [normal(66, 21), normal(22, depth), pairs, of_blocks, 2, rounds, *grouped]
    yield "matmul_float8", [normal(2, 60), normal(2, depth), pairs, of_blocks, 2, True, *plain]
    codes = rng.integers(2**32, size=(4, groups, 4, PANEL), dtype=np.uint32)
    exponents = rng.integers(120, 125, size=(4, groups, PANEL), dtype=np.uint8)
    yield "matmul_quantised", [normal(66, 21), normal(22, depth), QuantisedPanels(codes, exponents), *grouped]
    for router in ([None, False, False, 1.0, 1, 1, None], [normal(21), True, True, 2.5, 3, 2, normal(21)]):
        yield "route", [normal(3, 4), ints(*range(12)).reshape(3, 4), normal(3, 21), *router]
    for lines in (normal(39, 2 * PANEL) / 8, normal(39, 2 * PANEL, dtype="bfloat16").view(np.uint32)):
        yield "add_lora", [normal(3, 21), normal(3, depth - 1) / 8, lines, ints(0, 4)[:, None], ints(21), ints(1, 0, 1)]
    yield "weighted_sum", [normal(2, depth), normal(6, depth), normal(2, 3), normal(2, depth)]
    latents = [None, normal(1, 2, PANEL, 2 * PANEL, dtype="float16")]
    yield "rotate_and_store", [normal(7, 6 * PANEL), normal(7, 6), positions, *latents]
    sinks = [0.0, None, None, normal(2), 1]
    yield "attend", [normal(7, 4 * PANEL), normal(7, 4 * PANEL), *latents, *paging, 2, 0, 0.3, 0, *sinks]
    yield "select_positions", [normal(7, 16), normal(7, 14 * PANEL), latents[1], *paging, 1, normal(7, 7)]
    selection = np.tile(np.arange(1, 17, dtype=np.float32), (7, 1))
    # These are scratch memory. As memoryviews they don't count among the results.
    room = [np.empty((1, 1, *shape), np.float16).data for shape in [(2 * PANEL, PANEL), (PANEL, 2 * PANEL)]]
    yield "attend_selected", [normal(7, 4 * PANEL), selection, normal(7, 4 * PANEL), latents[1], *paging, 1, 0.3, *room]
    shapes = (1, 2, dim, PANEL), (1, 2, PANEL, 2 * PANEL)
    scaled = [
        ScaledPages(rng.integers(-127, 128, shape, np.int8), convert(normal(1, 2, PANEL) / 99, "float32"))
        for shape in shapes
    ]
    yield "rotate_and_store", [normal(7, 4 * dim), normal(7, 6), positions, *scaled]
    yield "attend", [normal(7, 2 * dim), normal(7, 2 * dim), *scaled, *paging, 2, 0, 0.3, 0]

    yield "gate", [normal(2, depth), normal(2, depth), normal(2, depth), Activation.RELU_SQUARED]
    paging = [ints(0, 1, 9), ints(2, 2, 0), ints(1, -1, -1)]
    filters = [normal(4, depth), normal(depth), Activation.SILU, normal(3, 3, depth)]
    yield "convolve", [normal(3, depth), normal(3, depth), *filters, *paging]
    constants = np.array([[0.5, 0.1, 0, 99, 0], [2, -1, 0.3, 0.6, 0.7]], np.float32)
    for betas in (None, normal(3, 2)):
        inputs = [normal(3, 2 * dim) / 4, normal(3, 2 * dim) / 4, normal(3, 2 * depth), normal(3, 2), betas]
        yield "scan", [normal(3, 2 * depth), *inputs, constants, 2, 1, normal(3, 2, dim, depth), *paging]
