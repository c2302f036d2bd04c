"""The references of all that rounds to integers. They take the native kernels' steps, and so find the same codes."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tprank.batch import Floats
from tprank.kernels.codes import SIGNS
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import BLOCK, GROUP, LARGEST_ROTATED_PEAK, LEAST_PEAK, WIDE_GROUP, Stored, groups_for
from tprank.kernels.tensors import as_tensor

_GRID_PEAK, _STEPS_TRIED, _CENTRES_TRIED = 119, 4, 7
_WEIGHTS_AT_ONCE = 1 << 16


def hadamard(out: Floats, x: Floats, transposed: bool, /) -> None:
    as_tensor(out).copy_(rotate(as_tensor(x), transposed=transposed))


def rotate(x: Tensor, *, transposed: bool = False) -> Tensor:
    """Each block of x [T, whole blocks], by the butterflies of csrc/hadamard.h."""
    blocks, signs = x.reshape(-1, BLOCK), as_tensor(SIGNS)
    blocks = blocks if transposed else blocks * signs
    for distance in (1, 2, 4, 8, 16, 32):
        first, second = blocks.unflatten(1, (-1, 2, distance)).unbind(2)
        blocks = torch.stack([first + second, first - second], 2).flatten(1)
    return (blocks * signs if transposed else blocks).reshape(x.shape)


def round_rows(x: Tensor) -> Tensor:
    """x, with each value moved to the nearest of its group's 255 levels."""
    groups = _grouped(x, GROUP)
    return _nearest_levels(groups, _peaks(groups)).flatten(1)[:, : x.shape[1]]


def rotate_and_round(x: Tensor) -> Tensor:
    """x rotated and rounded in wide groups, and padded to whole blocks."""
    groups = rotate(_grouped(x, WIDE_GROUP))
    peaks = (_peaks(groups).view(torch.int32) + 0x400 & ~0x7FF).view(torch.float32)
    peaks = torch.where(groups.isfinite().all(-1, keepdim=True) & (peaks < LARGEST_ROTATED_PEAK), peaks, torch.nan)
    return _nearest_levels(groups, peaks).flatten(1)[:, : groups_for(x.shape[1], rotated=True) * GROUP]


def _grouped(x: Tensor, size: int) -> Tensor:
    padded = functional.pad(x, (0, -x.shape[1] % size))
    return padded.reshape(len(x), padded.shape[1] // size, size)


def _peaks(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, keepdim=True).clamp(min=LEAST_PEAK)


def _nearest_levels(groups: Tensor, peaks: Tensor) -> Tensor:
    return torch.round(groups * (torch.tensor(127.0) / peaks)) * (peaks / 127)


def quantise(codes: Stored, scales: Stored, grids: Stored | None, weights: Stored, /) -> bool:
    """csrc/quantise.h explains the search."""
    step = max(1, _WEIGHTS_AT_ONCE // codes.shape[1])
    for rows in (slice(first, first + step) for first in range(0, len(weights), step)):
        groups = rotate(_grouped(as_tensor(np.array(widen(weights[rows]))), WIDE_GROUP) / BLOCK)
        if not groups.isfinite().all():
            return False
        exact = _peaks(groups) / torch.tensor([127.0 if grids is None else _GRID_PEAK])
        scale = (exact.view(torch.int32) + 0xFFFF & ~0xFFFF).view(torch.float32)
        as_tensor(scales[rows]).copy_(scale[..., 0])
        values = (groups * scale.reciprocal()).flatten(1)[:, : codes.shape[1]]
        if grids is not None:
            found, packed = _round_to_grids(values.reshape(-1, 2, GROUP // 2).permute(2, 1, 0).contiguous())
            values = found.permute(2, 1, 0).reshape(values.shape)
            grids[rows] = packed.int().numpy().astype(np.uint16).view(np.int16).reshape(len(values), -1)
        as_tensor(codes[rows]).copy_(values.round())
    return True


def _round_to_grids(values: Tensor) -> tuple[Tensor, Tensor]:
    """The codes of values [16, 2 halves, groups], and the groups' grids."""
    low, high = values.amin(0).clamp(max=0), values.amax(0).clamp(min=0)
    first = _nearest((high - low).amax(0) * torch.tensor(1 / 15), 1, 16) - 2
    steps = _nearest(first + torch.arange(_STEPS_TRIED)[:, None, None], 1, 16)  # [steps, 1, groups]
    first = _nearest(((low + high) * 0.5 + steps * 0.5) * 0.5 + 32, 0, 63) - _CENTRES_TRIED // 2
    centres = _nearest(first + torch.arange(_CENTRES_TRIED)[:, None, None, None], 0, 63)  # [centres, steps, 2, groups]
    positions = _positions(values[:, None, None], steps, centres)
    errors, nth = reduce(torch.add, (positions - _nearest(positions, 0, 15)).square().unbind()).min(0, keepdim=True)
    best = (errors[0].sum(1, keepdim=True) * steps.square()).argmin(0, keepdim=True)
    step, centre = steps.gather(0, best)[0], centres.gather(0, nth)[0].gather(0, best.expand(-1, 2, -1))[0]
    return _nearest(_positions(values, step, centre), 0, 15), step[0] - 1 + 16 * centre[0] + 1024 * centre[1]


def _positions(values: Tensor, steps: Tensor, centres: Tensor) -> Tensor:
    """Where the values lie on these grids, in codes."""
    inverses = steps.reciprocal()
    return values * inverses - ((centres * 2 - 64) * inverses - 8)


def _nearest(x: Tensor, lowest: int, highest: int) -> Tensor:
    return x.clamp(lowest, highest).round()
