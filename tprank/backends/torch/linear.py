"""Linear layers in torch: plain, for each expert, or for each head."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tprank.backends.interface import GroupedLinear, Linear, Routing
from tprank.backends.torch.weights import TorchWeights
from tprank.batch import Ints
from tprank.kernels.interface import Activation
from tprank.kernels.tensors import ACTIVATIONS, gated_result


class TorchLinear(Linear[Tensor]):
    """It multiplies in `dtype`, whatever the types of its weights and of x."""

    def __init__(
        self,
        weights: TorchWeights,
        bias: Tensor | None,
        activation: Activation,
        gated: bool,
        put: Callable[[Ints], Tensor],
        dtype: torch.dtype,
    ) -> None:
        self.weights, self.bias, self._put, self._dtype = weights, bias, put, dtype
        self._activate, self._gated = ACTIVATIONS[activation], gated
        step = max(1, weights.at_once // weights.inputs)
        starts = range(0, len(weights.values), step)
        self._pieces = [] if weights.values.dtype == dtype else [weights[start : start + step] for start in starts]

    def __call__(self, out: Tensor, x: Tensor) -> None:
        if not out.numel():
            return
        x, bias = x.to(self._dtype), None if self.bias is None else self.bias.to(self._dtype)
        if self._pieces:
            y = torch.cat([functional.linear(x, piece.widened(self._dtype)) for piece in self._pieces], dim=1)
            y = y if bias is None else y + bias
        else:
            y = functional.linear(x, self.weights.values, bias)
        width = out.shape[1]
        y = self._activate(y[:, :width]) * y[:, width:] if self._gated else self._activate(y)
        out.copy_(y)

    def look_up(self, out: Tensor, ids: Ints, entries: slice) -> None:
        rows = np.flatnonzero((ids >= entries.start) & (ids < entries.stop)).astype(np.int32)
        places = slice(None) if len(rows) == len(ids) else self._put(rows)
        out[places] = self.weights[self._put(ids[rows] - entries.start)].widened(out.dtype)


class TorchRouting(Routing[Tensor]):
    """The rows' visits, dealt into buckets of one expert each. No shape depends on what the router chose.

    A bucket holds as many visits as an expert gets on average, so at most half of the work is padding.
    """

    def __init__(self, weights: Tensor, chosen: Tensor, count: int) -> None:
        self.weights, self.visits = weights, (visits := chosen.flatten())
        self._size = size = -(-len(visits) // count)
        buckets = len(visits) if size == 1 else len(visits) // size + count
        arrivals = (visits[:, None] == torch.arange(count, device=visits.device)).cumsum(0)
        needed = (arrivals[-1] + size - 1) // size
        ends = needed.cumsum(0)
        self._bucket_rows = (ends - needed)[visits] * size + arrivals.gather(1, visits[:, None])[:, 0] - 1  # [T * k]
        self._bucket_experts = (torch.arange(buckets, device=visits.device)[:, None] >= ends[:-1]).sum(1)

    @property
    def chosen(self) -> Ints:
        return self.visits.int().cpu().numpy()

    def multiply(self, weights: TorchWeights, x: Tensor) -> Tensor:
        """Each visit's row of x times its expert's matrix."""
        buckets = x.new_zeros(len(self._bucket_experts), self._size, x.shape[1])
        buckets.flatten(0, 1)[self._bucket_rows] = x
        step = _matrices_at_once(weights)
        pieces = zip(buckets.split(step), self._bucket_experts.split(step), strict=True)
        products = [rows @ weights[experts].widened(x.dtype).mT for rows, experts in pieces]
        return torch.cat(products).flatten(0, 1)[self._bucket_rows]


@dataclass
class TorchGroupedLinear(GroupedLinear[Tensor]):
    sides: list[tuple[TorchWeights, Tensor | None]]  # one stack, or the gates and the ups, each with its biases
    activation: Activation
    limit: float

    def __call__(self, out: Tensor, x: Tensor, routing: Routing[Tensor]) -> None:
        assert isinstance(routing, TorchRouting)
        x, products = x[:, None].expand(-1, len(out) // len(x), -1).flatten(0, 1), []
        for weights, biases in self.sides:
            product = routing.multiply(weights, x)
            products.append(product if biases is None else product + biases[routing.visits])
        first, *ups = products
        out.copy_(
            gated_result(self.activation, first, ups[0], self.limit) if ups else ACTIVATIONS[self.activation](first)
        )


def multiply_by_head(weights: TorchWeights, out: Tensor, x: Tensor) -> None:
    heads, step = len(weights.values), _matrices_at_once(weights)
    rows = x.unflatten(0, (-1, heads)).transpose(0, 1)
    products = [rows[at : at + step] @ weights[at : at + step].widened(x.dtype).mT for at in range(0, heads, step)]
    out.copy_(torch.cat(products).transpose(0, 1).flatten(0, 1))


def _matrices_at_once(stack: TorchWeights) -> int:
    return max(1, stack.at_once // max(1, stack.values.shape[1] * stack.inputs))
