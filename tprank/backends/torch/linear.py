"""Linear layers and mixtures of experts in torch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tprank.backends.interface import Experts, Linear, Routing
from tprank.backends.torch.weights import TorchWeights
from tprank.batch import Ints
from tprank.kernels.interface import Activation
from tprank.kernels.tensors import ACTIVATIONS

WIDENED_VALUES = {"cpu": 1 << 19, "cuda": 1 << 25}
"""Weights that are widened at a time: what stays in a CPU's cache; on a GPU, enough to be worth a kernel's launch."""


class TorchLinear(Linear[Tensor]):
    def __init__(
        self,
        weights: TorchWeights,
        bias: Tensor | None,
        activation: Activation,
        gated: bool,
        put: Callable[[Ints], Tensor],
        dtype: torch.dtype,
    ) -> None:
        self._weights, self._bias, self._put, self._dtype = weights, bias, put, dtype
        self._activate, self._gated = ACTIVATIONS[activation], gated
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
        out.copy_(y)

    def rows(self, outputs: Ints) -> Tensor:
        return self._weights[self._put(outputs)].widened(self._dtype)


@dataclass(frozen=True)
class TorchExperts(Experts[Tensor]):
    gates: TorchWeights
    ups: TorchWeights
    downs: TorchWeights
    activate: Callable[[Tensor], Tensor]

    def route(self, scores: Tensor, k: int, normalise: bool) -> "TorchRouting":
        weights, chosen = scores.float().softmax(-1).topk(k)
        return self.assign(chosen, weights / weights.sum(-1, keepdim=True) if normalise else weights)

    def assign(self, chosen: Tensor, weights: Tensor) -> "TorchRouting":
        return TorchRouting(self, chosen, weights)


class TorchRouting(Routing[Tensor]):
    """The rows' visits, dealt into buckets of one expert each. No shape depends on what the router chose.

    A bucket holds as many visits as an expert gets on average, so at most half of the work is padding.
    """

    def __init__(self, experts: TorchExperts, chosen: Tensor, weights: Tensor) -> None:
        visits, count = chosen.flatten(), len(experts.ups.values)
        self._experts, self._weights = experts, weights
        self._size = size = -(-len(visits) // count)
        buckets = len(visits) if size == 1 else len(visits) // size + count
        arrivals = (visits[:, None] == torch.arange(count, device=visits.device)).cumsum(0)
        needed = (arrivals[-1] + size - 1) // size
        ends = needed.cumsum(0)
        self._bucket_rows = (ends - needed)[visits] * size + arrivals.gather(1, visits[:, None])[:, 0] - 1  # [T * k]
        self._bucket_experts = (torch.arange(buckets, device=visits.device)[:, None] >= ends[:-1]).sum(1)

    def gate_up(self, hidden: Tensor, x: Tensor) -> None:
        visitors = x[:, None].expand(-1, self._weights.shape[1], -1).flatten(0, 1)
        gates, ups = (self._multiply(weights, visitors) for weights in (self._experts.gates, self._experts.ups))
        hidden.copy_(self._experts.activate(gates) * ups)

    def down(self, out: Tensor, hidden: Tensor) -> None:
        results = self._multiply(self._experts.downs, hidden).unflatten(0, self._weights.shape)
        out.copy_((results * self._weights[..., None]).sum(1))

    def _multiply(self, weights: TorchWeights, x: Tensor) -> Tensor:
        """Each visit's row of x times its expert's matrix."""
        buckets = x.new_zeros(len(self._bucket_experts), self._size, x.shape[1])
        buckets.flatten(0, 1)[self._bucket_rows] = x
        step = max(1, _widened_values(weights) // max(1, weights.values.shape[1] * weights.inputs))
        pieces = zip(buckets.split(step), self._bucket_experts.split(step), strict=True)
        products = [rows @ weights[experts].widened(x.dtype).mT for rows, experts in pieces]
        return torch.cat(products).flatten(0, 1)[self._bucket_rows]


def _widened_values(weights: TorchWeights) -> int:
    return WIDENED_VALUES.get(weights.values.device.type, WIDENED_VALUES["cuda"])
