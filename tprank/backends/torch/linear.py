"""Linear layers and MoEs in torch. Integer codes stay packed on the device, and are widened a piece at a time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tprank.backends.interface import Experts, Linear, Routing
from tprank.batch import Ints
from tprank.kernels.interface import GROUP, ZERO_STEPS, Activation, Kernels, Stored, groups_for
from tprank.kernels.tensors import ACTIVATIONS, as_tensor
from tprank.weights.formats.floats import FloatFormat
from tprank.weights.formats.integers import IntegerFormat
from tprank.weights.formats.interface import WeightFormat
from tprank.weights.matrix import Matrix


@dataclass(frozen=True)
class TorchWeights:
    """Weights of N outputs and K inputs. Every tensor may have a first dimension more, for experts."""

    values: Tensor  # [N, K] floats; or, for K padded to whole groups, int8, or [N, K / 2] with two 4-bit codes a byte
    scales: Tensor | None  # [N, S]
    zeros: Tensor | None  # [N, S], of 4-bit codes
    restore: Tensor | None  # [1, K]: where each input lies, if a checkpoint keeps them in another order
    inputs: int
    span: int = 1  # groups to a scale

    @classmethod
    def load(cls, matrices: Sequence[Matrix], form: WeightFormat, kernels: Kernels, device: torch.device) -> Self:
        """The matrices side by side. Only a chunk of one is on the host at a time."""
        outputs, inputs = sum(matrix.outputs for matrix in matrices), matrices[0].inputs

        def empty(columns: int, dtype: torch.dtype) -> Tensor:
            return torch.empty((outputs, columns), dtype=dtype, device=device)

        span, order = 1, None
        if isinstance(form, IntegerFormat):
            span, order, count = form.span, form.order, form.scales_for(inputs)
            codes = empty(groups_for(inputs) * GROUP * form.bits // 8, torch.int8 if form.bits == 8 else torch.uint8)
            tensors = [codes, empty(count, torch.float16), *([empty(count, torch.uint8)] if form.bits == 4 else [])]
        else:
            tensors = [empty(inputs, getattr(torch, form.name))]
        first = 0
        for matrix in matrices:
            for chunk, arrays in _chunks(matrix, form, kernels):
                for tensor, array in zip(tensors, arrays, strict=True):
                    tensor[first + chunk.start : first + chunk.stop] = as_tensor(np.ascontiguousarray(array)).to(device)
            first += matrix.outputs
        restore = None if order is None else as_tensor(np.argsort(order)[None]).to(device)
        scales, zeros = (*tensors[1:], None, None)[:2]
        return cls(tensors[0], scales, zeros, restore, inputs, span)

    @classmethod
    def stack(cls, experts: Sequence[Self]) -> Self:
        """Experts of one format and shape, as one set of weights."""

        def stacked(tensors: list[Tensor | None]) -> Tensor | None:
            return None if tensors[0] is None else torch.stack([tensor for tensor in tensors if tensor is not None])

        first, restores = experts[0], [expert.restore for expert in experts]
        if any(restore is not None for restore in restores):
            plain = torch.arange(first.inputs, device=first.values.device)[None]
            restores = [plain if restore is None else restore for restore in restores]
        scales, zeros = stacked([expert.scales for expert in experts]), stacked([expert.zeros for expert in experts])
        values = torch.stack([expert.values for expert in experts])
        return cls(values, scales, zeros, stacked(restores), first.inputs, first.span)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.values, self.scales, self.zeros) if tensor is not None)

    def __getitem__(self, index: slice | Tensor) -> Self:
        """Some outputs; of a stack, some experts."""
        scales, zeros = (None if tensor is None else tensor[index] for tensor in (self.scales, self.zeros))
        restore = self.restore[index] if self.restore is not None and self.values.ndim == 3 else self.restore
        return replace(self, values=self.values[index], scales=scales, zeros=zeros, restore=restore)

    def widened(self, dtype: torch.dtype) -> Tensor:
        """[N, K] floats."""
        if self.scales is None:
            return self.values.to(dtype)
        codes = self.values if self.zeros is None else torch.cat([self.values & 15, self.values >> 4], dim=-1)
        groups = codes.unflatten(-1, (codes.shape[-1] // GROUP, GROUP)).float()

        def by_group(tensor: Tensor) -> Tensor:
            spread = tensor[..., None].expand(*tensor.shape, self.span).flatten(-2)
            return spread[..., : groups.shape[-2], None].float()

        if self.zeros is not None:
            groups -= by_group(self.zeros) / ZERO_STEPS
        groups *= by_group(self.scales)
        weights: Tensor = groups.flatten(-2)[..., : self.inputs].to(dtype)
        return weights if self.restore is None else weights.gather(-1, self.restore.expand_as(weights))


def _chunks(matrix: Matrix, form: WeightFormat, kernels: Kernels) -> Iterator[tuple[slice, list[Stored]]]:
    if isinstance(form, FloatFormat):
        yield from ((chunk, [values]) for chunk, values in form.read(matrix))
        return
    assert isinstance(form, IntegerFormat)
    for chunk, codes in form.read(matrix, kernels):
        if codes.zeros is None:
            yield chunk, [codes.values, codes.scales]
        else:  # the first half of the inputs in the low nibbles
            low, high = np.split(codes.values, 2, axis=1)
            yield chunk, [low | high << 4, codes.scales, codes.zeros]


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

    def look_up(self, out: Tensor, ids: Ints, entries: slice) -> None:
        rows = np.flatnonzero((ids >= entries.start) & (ids < entries.stop)).astype(np.int32)
        out[self._put(rows)] = self._weights[self._put(ids[rows] - entries.start)].widened(self._dtype)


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
