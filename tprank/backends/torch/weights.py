"""Weights in torch. Codes stay packed on the device, and are widened a piece at a time."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tprank.kernels.codes import Coding
from tprank.kernels.interface import GROUP, ZERO_STEPS, Kernels, Stored, groups_for
from tprank.kernels.tensors import as_tensor
from tprank.weights.formats.coded import CodedFormat
from tprank.weights.formats.floats import FloatFormat
from tprank.weights.formats.interface import WeightFormat
from tprank.weights.matrix import Matrix

WIDENED_VALUES = {"cpu": 1 << 19, "cuda": 1 << 25}
"""Weights that are widened at a time: what stays in a CPU's cache; on a GPU, enough to be worth a kernel's launch."""


@dataclass(frozen=True)
class TorchWeights:
    """Weights of N outputs and K inputs. Every tensor may have a first dimension more, for experts."""

    values: Tensor  # [N, K] floats; or codes, for K padded to whole groups, of which 4-bit ones lie two in a byte
    scales: Tensor | None  # [N, S]
    zeros: Tensor | None  # [N, S], of 4-bit integers
    restore: Tensor | None  # [1, K]: where each input lies, if a checkpoint keeps them in another order
    inputs: int
    span: int = 1  # groups to a scale
    coding: Coding | None = None

    @classmethod
    def load(cls, matrices: Sequence[Matrix], form: WeightFormat, kernels: Kernels, device: torch.device) -> Self:
        """The matrices side by side. Only a chunk of one is on the host at a time."""
        outputs, inputs = sum(matrix.outputs for matrix in matrices), matrices[0].inputs

        def empty(columns: int, dtype: torch.dtype) -> Tensor:
            return torch.empty((outputs, columns), dtype=dtype, device=device)

        span, order, coding = 1, None, None
        if isinstance(form, CodedFormat):
            span, order, coding, count = form.span, form.order, form.coding, form.scales_for(inputs)
            tensors = [
                empty(
                    groups_for(inputs) * GROUP * coding.bits // 8, torch.int8 if coding is Coding.INT8 else torch.uint8
                ),
                empty(count, as_tensor(np.empty(0, form.scale_type)).dtype),
                *([empty(count, torch.uint8)] if coding is Coding.INT4 else []),
            ]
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
        return cls(tensors[0], scales, zeros, restore, inputs, span, coding)

    @classmethod
    def stack(cls, experts: Iterable[Self], count: int) -> Self:
        """Experts of one format and shape as one set of weights. Only one of them need be loaded at a time."""
        stacks: list[Tensor | None] = []
        restores = []
        for index, expert in enumerate(experts):
            parts = expert.values, expert.scales, expert.zeros
            stacks = stacks or [None if part is None else part.new_empty(count, *part.shape) for part in parts]
            for stack, part in zip(stacks, parts, strict=True):
                if stack is not None and part is not None:
                    stack[index] = part
            restores.append(expert.restore)
        (values, scales, zeros), restore = stacks, None
        assert values is not None
        if any(own is not None for own in restores):
            plain = torch.arange(expert.inputs, device=values.device)[None]
            restore = torch.stack([plain if own is None else own for own in restores])
        return replace(expert, values=values, scales=scales, zeros=zeros, restore=restore)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (self.values, self.scales, self.zeros) if tensor is not None)

    @property
    def at_once(self) -> int:
        """How many weights to widen at a time."""
        return WIDENED_VALUES.get(self.values.device.type, WIDENED_VALUES["cuda"])

    def __getitem__(self, index: slice | Tensor) -> Self:
        """Some outputs; of a stack, some experts."""
        scales, zeros = (None if tensor is None else tensor[index] for tensor in (self.scales, self.zeros))
        restore = self.restore[index] if self.restore is not None and self.values.ndim == 3 else self.restore
        return replace(self, values=self.values[index], scales=scales, zeros=zeros, restore=restore)

    def widened(self, dtype: torch.dtype) -> Tensor:
        """[N, K] floats."""
        if self.scales is None:
            return self.values.to(dtype)
        codes, scales = self.values, self.scales
        if self.coding in (Coding.INT4, Coding.FP4):
            codes = torch.cat([codes & 15, codes >> 4], dim=-1)
        if self.coding is Coding.FP4:  # moved into place, E2M1's bits are an E4M3 of its value over 64
            codes, scales = (codes & 7) << 2 | (codes & 8) << 4, (scales.int() << 23).view(torch.float32) * 64
        if self.coding in (Coding.FP4, Coding.FP8):
            codes = codes.view(torch.float8_e4m3fn)
        groups = codes.unflatten(-1, (codes.shape[-1] // GROUP, GROUP)).float()

        def by_group(tensor: Tensor) -> Tensor:
            spread = tensor[..., None].expand(*tensor.shape, self.span).flatten(-2)
            return spread[..., : groups.shape[-2], None].float()

        if self.zeros is not None:
            groups -= by_group(self.zeros) / ZERO_STEPS
        groups *= by_group(scales)
        weights: Tensor = groups.flatten(-2)[..., : self.inputs].to(dtype)
        return weights if self.restore is None else weights.gather(-1, self.restore.expand_as(weights))


def _chunks(matrix: Matrix, form: WeightFormat, kernels: Kernels) -> Iterator[tuple[slice, list[Stored]]]:
    if isinstance(form, FloatFormat):
        yield from ((chunk, [values]) for chunk, values in form.read(matrix))
        return
    assert isinstance(form, CodedFormat)
    for chunk, codes in form.read(matrix, kernels):
        values = codes.values
        if form.coding.bits == 4:  # the first half of the inputs in the low nibbles
            low, high = np.split(values, 2, axis=1)
            values = low | high << 4
        yield chunk, [values, codes.scales, *([] if codes.zeros is None else [codes.zeros])]
