"""The reference of csrc/quantise.h, which explains the search. It takes the same steps, and so finds the same codes."""

from functools import reduce

import torch

from tprank.batch import Floats
from tprank.kernels.interface import GROUP, ZERO_STEPS, Stored
from tprank.kernels.tensors import as_tensor

GRIDS = 15
GROUPS_AT_ONCE = 1024


def quantise(codes: Stored, scales: Stored, zeros: Stored | None, weights: Floats, importance: Floats, /) -> None:
    lowest, highest = (-127, 127) if zeros is None else (0, 15)
    step = max(1, GROUPS_AT_ONCE // scales.shape[1])
    for first in range(0, len(weights), step):
        rows = slice(first, first + step)
        values = as_tensor(weights[rows]).view(-1, GROUP).T.contiguous()  # [32, groups]
        counts = as_tensor(importance).view(-1, GROUP).T.repeat(1, len(weights[rows]))
        scale, zero = _search(values, counts, lowest, highest)
        stored, steps = scale.clamp(2.0**-24, 65504).half(), (zero * ZERO_STEPS).clamp(0, 255).round()
        nearest = (values * stored.float().reciprocal() + steps / ZERO_STEPS).clamp(lowest, highest).round()
        as_tensor(codes[rows]).view(-1, GROUP).copy_(nearest.T)
        as_tensor(scales[rows]).view(-1).copy_(stored)
        if zeros is not None:
            as_tensor(zeros[rows]).view(-1).copy_(steps)


def _search(
    values: torch.Tensor, importance: torch.Tensor, lowest: int, highest: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scale and zero point of each column of values [32, groups]."""
    nibbles = lowest == 0
    low, high = values.amin(0).clamp(max=0), values.amax(0).clamp(min=0)
    total, weighted_sum = _sum(importance), _sum(importance * values)
    extent = (high - low if nibbles else torch.maximum(high, -low)).clamp(min=2.0**-60)
    scale = extent / torch.full_like(extent, highest)
    zero = -low / scale if nibbles else torch.zeros_like(scale)

    grid = torch.arange(GRIDS)[:, None]
    inverse = (14.5 + 0.5 * (grid // 3) if nibbles else 127.25 - 0.5 * grid) / extent
    shift = 7.25 + 0.25 * (grid % 3) - (high + low) * 0.5 * inverse if nibbles else torch.zeros_like(inverse)
    code = (values[:, None] * inverse + shift).clamp(lowest, highest).round()  # [32, grids, groups]
    weighted = importance[:, None] * code
    codes, squares, products = _sum(weighted), _sum(weighted * code), _sum(weighted * values[:, None])
    if nibbles:
        squares, products = squares - codes * codes / total, products - codes * weighted_sum / total
    fit = products / squares
    point = (codes - weighted_sum / fit) / total if nibbles else torch.zeros_like(fit)
    usable = (squares > total * 0.25) & (point >= 0) & (point <= 15)
    explained, best = torch.where(usable, fit * products, 0).max(0, keepdim=True)
    found = explained[0] > 0
    return torch.where(found, fit.gather(0, best)[0], scale), torch.where(found, point.gather(0, best)[0], zero)


def _sum(terms: torch.Tensor) -> torch.Tensor:
    """Over the first dimension, in order."""
    return reduce(torch.add, terms.unbind())
