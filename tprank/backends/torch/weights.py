"""Weights on a torch device. Integer codes stay packed there, and are widened a piece at a time as they are used."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tprank.kernels.interface import GROUP, ZERO_STEPS, Kernels, Stored, groups_for
from tprank.kernels.tensors import as_tensor
from tprank.weights.formats.floats import FloatFormat
from tprank.weights.formats.integers import IntegerFormat
from tprank.weights.formats.interface import WeightFormat
from tprank.weights.matrix import Matrix


@dataclass(frozen=True)
class TorchWeights:
    """Of N outputs and K inputs. Every tensor may have a first dimension more, for experts."""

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
        """Of one form and shape."""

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
