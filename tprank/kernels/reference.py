"""The kernels in plain torch: the oracle of the tests, and of the native kernels' self-check.

interface.py documents them. They agree with the native kernels within float tolerance, but a row's last bits may
change with its batch.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch.nn import functional

from tprank.batch import Draw, Draws, Floats, Ints
from tprank.kernels.attention_reference import attend as attend
from tprank.kernels.attention_reference import attend_selected as attend_selected
from tprank.kernels.attention_reference import rotate_and_store as rotate_and_store
from tprank.kernels.attention_reference import rotation as rotation
from tprank.kernels.attention_reference import select_positions as select_positions
from tprank.kernels.codes import Codes, Coding
from tprank.kernels.compression import compress as compress
from tprank.kernels.compression import expand
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import (
    GROUP,
    PANEL,
    Activation,
    CompressedPairs,
    ExpertRouting,
    QuantisedPanels,
    Router,
    Stored,
    Table,
    panels_for,
)
from tprank.kernels.lora_reference import add_lora as add_lora
from tprank.kernels.rounding_reference import hadamard as hadamard
from tprank.kernels.rounding_reference import quantise as quantise
from tprank.kernels.rounding_reference import rotate_and_round, round_rows
from tprank.kernels.tensors import ACTIVATIONS, as_tensor, expert_chooser, gated_result

WIDENED_PANELS = 32
"""Panels that are widened to float32 at a time, so that no copy of a whole matrix is made."""


def relative_error(actual: Floats, expected: Floats) -> float:
    """The largest error of any value, as a share of its own size plus its row's root mean square. NaN is infinite."""
    if not expected.size:
        return 0.0
    size = np.abs(expected, dtype=np.float64)
    with np.errstate(invalid="ignore"):
        scale = size + np.sqrt(np.square(size).mean(-1, keepdims=True)) + np.finfo(np.float32).tiny
        return float(np.nan_to_num((np.abs(actual - expected) / scale).max(), nan=np.inf, posinf=np.inf))


def matmul(
    out: Floats,
    x: Floats,
    panels: Stored,
    bias: Floats | None,
    activation: Activation,
    gated: bool,
    visits: ExpertRouting | None = None,
    /,
) -> None:
    _multiply(out, as_tensor(x), lambda some: widen(_by_output(panels[some])), bias, activation, gated, visits)


def matmul_bfloat16(
    out: Floats,
    x: Floats,
    pairs: Stored | CompressedPairs,
    rounds: bool,
    bias: Floats | None,
    activation: Activation,
    gated: bool,
    visits: ExpertRouting | None = None,
    /,
) -> None:
    def weights(some: slice) -> Floats:
        return widen(_by_output(_plain(pairs, some)).view(np.uint16))[:, : x.shape[1]]

    _multiply(out, _in_bfloat16(x, rounds), weights, bias, activation, gated, visits)


def matmul_float8(
    out: Floats,
    x: Floats,
    pairs: Stored,
    scales: Floats,
    span: int,
    rounds: bool,
    bias: Floats | None,
    activation: Activation,
    gated: bool,
    visits: ExpertRouting | None = None,
    /,
) -> None:
    def weights(some: slice) -> Floats:
        values = np.pad(_by_output(pairs[some]), ((0, 0), (0, -pairs.shape[1] % (GROUP // 2)))).view(np.uint8)
        return Codes(Coding.FP8, values, _by_output(scales[some])).weights(x.shape[1], span)

    _multiply(out, _in_bfloat16(x, rounds), weights, bias, activation, gated, visits)


def _in_bfloat16(x: Floats, rounds: bool) -> torch.Tensor:
    return as_tensor(x).bfloat16().float() if rounds else as_tensor(x)


def matmul_quantised(
    out: Floats,
    x: Floats,
    panels: QuantisedPanels,
    bias: Floats | None,
    activation: Activation,
    gated: bool,
    visits: ExpertRouting | None = None,
    /,
    *,
    rounds: bool = True,
) -> None:
    """The quantised matmul. Unless it `rounds`, x stays as it is, which no native kernel offers."""
    rows = as_tensor(x if panels.order is None else x[:, panels.order])
    if rounds:
        rows = rotate_and_round(rows) if panels.rotated else round_rows(rows)

    def weights(some: slice) -> Floats:
        codes = Codes.from_panels(panels, np.arange(some.start * PANEL, some.stop * PANEL, dtype=np.int32))
        return replace(codes, rotated=codes.rotated and not rounds).weights(rows.shape[1], panels.span)

    _multiply(out, rows, weights, bias, activation, gated, visits)


def _plain(panels: Stored | CompressedPairs, some: slice | Ints) -> Stored:
    return expand(panels, some) if isinstance(panels, CompressedPairs) else panels[some]


def _by_output(panels: Stored) -> Stored:
    """Rearranges panels [P, lines, 16, ...] as [P * 16, lines, ...]."""
    return np.ascontiguousarray(panels.swapaxes(1, 2)).reshape(-1, panels.shape[1], *panels.shape[3:])


def _multiply(
    out: Floats,
    x: torch.Tensor,
    weights: Callable[[slice], Floats],
    bias: Floats | None,
    activation: Activation,
    gated: bool,
    visits: ExpertRouting | None,
) -> None:
    """Any matmul, given the weights [outputs, K] of some of its panels."""
    chosen, columns, limit = visits or ExpertRouting(
        np.zeros(len(out), np.int32), np.array([[0, out.shape[1]]], np.int32)
    )
    stop = 0
    for expert, (left, right) in enumerate(columns.tolist()):
        first, stop, rows = stop, stop + (panels_for(right - left) << gated), np.flatnonzero(chosen == expert)
        if not len(rows) or first == stop:
            continue
        own = x[rows // (len(out) // len(x))]
        parts = (weights(slice(at, min(stop, at + WIDENED_PANELS))) for at in range(first, stop, WIDENED_PANELS))
        products = torch.cat([own @ as_tensor(part).T for part in parts], dim=1)
        if bias is not None:
            products += as_tensor(bias[first * PANEL : stop * PANEL])
        panels = products.unflatten(1, (-1, PANEL))
        result = (
            gated_result(activation, panels[:, 0::2], panels[:, 1::2], limit)
            if gated
            else ACTIVATIONS[activation](panels)
        )
        out[rows, left:right] = result.flatten(1)[:, : right - left].numpy()


def pack(panels: Stored, rows: Stored, outputs: Ints, /) -> None:
    panels[outputs // PANEL, :, outputs % PANEL] = rows


def look_up(out: Floats, ids: Ints, panels: Table, first: int, count: int, /) -> None:
    rows = np.flatnonzero((ids >= first) & (ids < first + count))
    outputs = ids[rows] - first
    if isinstance(panels, QuantisedPanels):
        out[rows] = Codes.from_panels(panels, outputs).weights(out.shape[1], panels.span, panels.order)
        return
    lines = np.ascontiguousarray(_plain(panels, outputs // PANEL)[np.arange(len(rows)), :, outputs % PANEL])
    out[rows] = widen(lines.view(np.uint16) if lines.dtype == np.uint32 else lines)[:, : out.shape[1]]


def scale_add(out: Floats, x: Floats, scale: float, y: Floats | None, /) -> None:
    scaled = as_tensor(x) * scale
    as_tensor(out).copy_(scaled if y is None else scaled + as_tensor(y))


def gate(out: Floats, x: Floats, gates: Floats, activation: Activation, /) -> None:
    as_tensor(out).copy_(as_tensor(x) * ACTIVATIONS[activation](as_tensor(gates)))


def convolve(
    out: Floats,
    x: Floats,
    weights: Floats,
    bias: Floats | None,
    activation: Activation,
    states: Floats,
    positions: Ints,
    slots: Ints,
    saves: Ints,
    /,
) -> None:
    def step(state: torch.Tensor, row: slice) -> tuple[torch.Tensor, torch.Tensor]:
        window = torch.cat([state, as_tensor(x[row])[:, None]], dim=1)
        sums = (window * as_tensor(weights)).sum(1)
        return window[:, 1:], ACTIVATIONS[activation](sums if bias is None else sums + as_tensor(bias))

    _row_by_row(out, step, states, positions, slots, saves)


def scan(
    out: Floats,
    queries: Floats,
    keys: Floats,
    values: Floats,
    steps: Floats,
    betas: Floats | None,
    constants: Floats,
    group: int,
    offset: int,
    states: Floats,
    positions: Ints,
    slots: Ints,
    saves: Ints,
    /,
) -> None:
    _, heads, key_dim, value_dim = states.shape
    rate, bias, least, most, skip = as_tensor(constants).unbind(1)
    readers = (torch.arange(heads) + offset) // group

    def step(state: torch.Tensor, row: slice) -> tuple[torch.Tensor, torch.Tensor]:
        query, key = (
            as_tensor(each[row]).unflatten(1, (each.shape[1] // key_dim, key_dim))[:, readers, :, None]
            for each in (queries, keys)
        )
        value = as_tensor(values[row]).view(1, heads, value_dim)
        own_step = functional.softplus(as_tensor(steps[row]) + bias).clamp(least, most)
        state = state * torch.exp(-rate * own_step)[..., None, None]
        if betas is None:
            update = own_step[..., None] * value
        else:
            update = as_tensor(betas[row]).sigmoid()[..., None] * (value - (key * state).sum(2))
        state = state + key * update[:, :, None]
        return state, ((query * state).sum(2) + skip[:, None] * value).flatten(1)

    _row_by_row(out, step, states, positions, slots, saves)


def _row_by_row(
    out: Floats,
    step: Callable[[torch.Tensor, slice], tuple[torch.Tensor, torch.Tensor]],
    states: Floats,
    positions: Ints,
    slots: Ints,
    saves: Ints,
) -> None:
    for row, (position, slot, save) in enumerate(zip(positions, slots, saves, strict=True)):
        before = as_tensor(states[slot, None] if position else np.zeros_like(states[:1]))
        states[slot], out[row] = (result[0].numpy() for result in step(before, slice(row, row + 1)))
        if save >= 0:
            states[save] = states[slot]


def route(
    weights: Floats,
    chosen: Ints,
    logits: Floats,
    bias: Floats | None,
    sigmoid: bool,
    normalise: bool,
    scale: float,
    groups: int,
    top_groups: int,
    expert_scales: Floats | None,
    /,
) -> None:
    router = Router(bias, sigmoid, normalise, scale, groups, top_groups, expert_scales)
    results = expert_chooser(router, chosen.shape[1], as_tensor)(as_tensor(logits))
    weights[:], chosen[:] = (result.numpy() for result in results)


def weighted_sum(out: Floats, x: Floats, weights: Floats, y: Floats | None, /) -> None:
    total = (as_tensor(x).unflatten(0, weights.shape) * as_tensor(weights)[..., None]).sum(1)
    as_tensor(out).copy_(total if y is None else total + as_tensor(y))


def sample(tokens: Floats, logits: Floats, draws: Draws, /) -> None:
    for index, (row, *options) in enumerate(draws.tolist()):
        tokens[index] = _token(as_tensor(logits)[int(row)], Draw(int(row), *options))


def _token(logits: torch.Tensor, draw: Draw) -> int:
    if not logits.max().isfinite():
        return -1
    if not draw.temperature:
        return int(logits.argmax())
    weights = ((logits - logits.max()).double() / draw.temperature).exp()
    if 0 < draw.top_k < len(logits):
        weights *= logits >= logits.topk(int(draw.top_k)).values[-1]
    if draw.top_p < 1:
        descending = weights.sort(descending=True).values
        sums = descending.cumsum(0)
        weights *= weights >= descending[torch.searchsorted(sums, draw.top_p * sums[-1])]
    cumulative = (weights * (weights >= draw.min_p)).cumsum(0)
    return int(torch.searchsorted(cumulative, draw.uniform * cumulative[-1], right=True))


def take_rows(out: Floats, x: Floats, rows: Ints, /) -> None:
    out[:] = x[rows]


def log_softmax(out: Floats, logits: Floats, /) -> bool:
    as_tensor(out).copy_(as_tensor(logits).log_softmax(0))
    return not np.isnan(out).any()


def top_k(ids: Ints, scores: Floats, /) -> None:
    as_tensor(ids).copy_(as_tensor(scores).argsort(descending=True, stable=True)[: len(ids)])


def norm(out: Floats, x: Floats, weight: Floats, bias: Floats | None, epsilon: float, centered: bool, /) -> None:
    runs = as_tensor(x).unflatten(1, (x.shape[1] // len(weight), len(weight)))
    if centered:
        runs = runs - runs.mean(-1, keepdim=True)
    runs = runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + epsilon) * as_tensor(weight)
    as_tensor(out).copy_((runs if bias is None else runs + as_tensor(bias)).flatten(1))
