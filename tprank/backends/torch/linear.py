"""Linear layers and mixtures of experts in torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tprank.backends.torch.weights import TorchWeights
from tprank.batch import Ints
from tprank.kernels.interface import Activation
from tprank.kernels.reference import ACTIVATIONS

WIDENED_VALUES = {"cpu": 1 << 19, "cuda": 1 << 25}
"""Weights that are widened at a time: what stays in a CPU's cache; on a GPU, enough to be worth a kernel's launch."""


class TorchLinear:
    def __init__(
        self,
        weights: TorchWeights,
        bias: Tensor | None,
        activation: Activation,
        gated: bool,
        accumulate: bool,
        put: Callable[[Ints], Tensor],
        dtype: torch.dtype,
    ) -> None:
        self._weights, self._bias, self._put, self._dtype = weights, bias, put, dtype
        self._activate, self._gated, self._accumulate = ACTIVATIONS[activation], gated, accumulate
        step = max(1, _widened_values(weights) // weights.inputs)
        starts = range(0, len(weights.values), step)
        self._pieces = [] if weights.values.dtype == dtype else [weights[start : start + step] for start in starts]

    def __call__(self, out: Tensor, x: Tensor) -> None:
        if not out.numel():
            return
        if self._pieces:
            y = torch.cat([functional.linear(x, piece.widened(self._dtype)) for piece in self._pieces], dim=1)
            y = y if self._bias is None else y + self._bias
        else:
            y = functional.linear(x, self._weights.values, self._bias)
        width = out.shape[1]
        y = self._activate(y[:, :width]) * y[:, width:] if self._gated else self._activate(y)
        out.add_(y) if self._accumulate else out.copy_(y)

    def rows(self, outputs: Ints) -> Tensor:
        return self._weights[self._put(outputs)].widened(self._dtype)


@dataclass(frozen=True)
class Tiles:
    """Visits of rows to experts, dealt into tiles of one expert each. No shape depends on what the router chose."""

    size: int
    experts: Tensor  # [tiles]
    places: Tensor  # [T * k]: each visit's place among the tiles' rows
    weights: Tensor  # [T, k]


class TorchExperts:
    """Tiles hold as many visits as an expert gets on average, so at most half of the work is padding."""

    def __init__(self, gates: TorchWeights, ups: TorchWeights, downs: TorchWeights, activation: Activation) -> None:
        self._gates, self._ups, self._downs = gates, ups, downs
        self._activate = ACTIVATIONS[activation]

    def route(self, scores: Tensor, k: int, normalise: bool) -> Tiles:
        weights, chosen = scores.float().softmax(-1).topk(k)
        return self.assign(chosen, weights / weights.sum(-1, keepdim=True) if normalise else weights)

    def assign(self, chosen: Tensor, weights: Tensor) -> Tiles:
        visits, count = chosen.flatten(), len(self._ups.values)
        size = -(-len(visits) // count)
        tiles = len(visits) if size == 1 else len(visits) // size + count
        arrivals = (visits[:, None] == torch.arange(count, device=visits.device)).cumsum(0)
        needed = (arrivals[-1] + size - 1) // size
        ends = needed.cumsum(0)
        places = (ends - needed)[visits] * size + arrivals.gather(1, visits[:, None])[:, 0] - 1
        experts = (torch.arange(tiles, device=visits.device)[:, None] >= ends[:-1]).sum(1)
        return Tiles(size, experts, places, weights)

    def expand(self, hidden: Tensor, x: Tensor, routing: Tiles) -> None:
        visitors = x[:, None].expand(-1, routing.weights.shape[1], -1).flatten(0, 1)
        gates, ups = (_multiply(weights, visitors, routing) for weights in (self._gates, self._ups))
        hidden.copy_(self._activate(gates) * ups)

    def contract(self, out: Tensor, hidden: Tensor, routing: Tiles) -> None:
        results = _multiply(self._downs, hidden, routing).unflatten(0, routing.weights.shape)
        out += (results * routing.weights[..., None]).sum(1).to(out.dtype)


def _multiply(weights: TorchWeights, x: Tensor, routing: Tiles) -> Tensor:
    """Each visit's row of x times its expert's matrix."""
    tiled = x.new_zeros(len(routing.experts), routing.size, x.shape[1])
    tiled.flatten(0, 1)[routing.places] = x
    step = max(1, _widened_values(weights) // max(1, weights.values.shape[1] * weights.inputs))
    pieces = zip(tiled.split(step), routing.experts.split(step), strict=True)
    products = [rows @ weights[experts].widened(x.dtype).mT for rows, experts in pieces]
    return torch.cat(products).flatten(0, 1)[routing.places]


def _widened_values(weights: TorchWeights) -> int:
    return WIDENED_VALUES.get(weights.values.device.type, WIDENED_VALUES["cuda"])
