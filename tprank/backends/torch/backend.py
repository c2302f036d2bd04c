"""The backend of `--kernels torch` and of GPUs: tensors on one torch device.

Nothing in a forward waits for the device: indices travel to it, and only `download` brings values back.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tprank.backends.interface import Backend, CacheLayout, Expert, Projection, StateLayout
from tprank.backends.torch.kv_cache import TorchCache
from tprank.backends.torch.linear import TorchGroupedLinear, TorchLinear, TorchRouting, multiply_by_head
from tprank.backends.torch.states import TorchStates
from tprank.backends.torch.weights import TorchWeights
from tprank.batch import Floats, Indices, Ints
from tprank.errors import StartupError
from tprank.kernels.interface import Activation, Kernels, Router
from tprank.kernels.tensors import ACTIVATIONS, expert_chooser
from tprank.settings import Weights
from tprank.weights.formats.coded import CodedFormat
from tprank.weights.formats.interface import WeightFormat
from tprank.weights.formats.registry import common_format, format_of
from tprank.weights.matrix import Matrix


class TorchBackend(Backend[Tensor]):
    """Activations are of `dtype`; `rounder` quantises on the host, at load."""

    panel = 1

    def __init__(self, device: torch.device, dtype: torch.dtype, weights: Weights, rounder: Kernels) -> None:
        self.device, self.dtype = device, dtype
        self.weight_bytes = 0
        self._weights, self._rounder = weights, rounder
        # On Hopper and Blackwell torch sends masked attention to cuDNN, which builds a plan for every new length and is
        # reported to corrupt outputs. The switch is the process's, so it covers an adapted module's own calls too.
        torch.backends.cuda.enable_cudnn_sdp(False)

    def empty(self, rows: int, columns: int) -> Tensor:
        return torch.empty((rows, columns), dtype=self.dtype, device=self.device)

    def put(self, values: Floats | Indices, dtype: torch.dtype | None = None) -> Tensor:
        """Floats to compute with, or integers to index by."""
        dtype = dtype or (self.dtype if values.dtype.kind == "f" else torch.int64)
        tensor = torch.from_numpy(np.ascontiguousarray(values)).to(dtype)
        # The driver stages pageable memory before it returns, so the array may change at once.
        return tensor.to(self.device, non_blocking=True)

    def upload(self, values: Floats) -> Tensor:
        return self.put(values)

    def download(self, x: Tensor) -> Floats:
        return x.cpu().float().numpy()

    def from_torch(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype) if tensor.is_floating_point() else tensor

    def to_torch(self, x: Tensor) -> Tensor:
        return x

    def copy(self, out: Tensor, x: Tensor) -> None:
        out.copy_(x)

    def add(self, out: Tensor, x: Tensor, y: Tensor) -> None:
        torch.add(x, y, out=out)

    def multiply(self, out: Tensor, x: Tensor, factor: float) -> None:
        torch.mul(x, factor, out=out)

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, activation: Activation = Activation.IDENTITY) -> None:
        out.copy_(x * ACTIVATIONS[activation](gates))

    def divide(self, out: Tensor, x: Tensor, row: Tensor) -> None:
        torch.div(x, row, out=out)

    def take_rows(self, out: Tensor, x: Tensor, rows: Indices) -> None:
        out.copy_(x[self.put(rows)])

    def put_rows(self, out: Tensor, x: Tensor, rows: Indices) -> None:
        out[self.put(rows)] = x

    def linear(
        self, matrices: Sequence[Matrix], activation: Activation = Activation.IDENTITY, *, gated: bool = False
    ) -> TorchLinear:
        form = common_format(matrices, self._weights)
        assert form is not None
        bias = None
        if any(matrix.bias for matrix in matrices):
            bias = self.put(np.concatenate([matrix.read_bias() for matrix in matrices]))
        return TorchLinear(self._load(matrices, form), bias, activation, gated, self.put, self.dtype)

    def grouped_linear(
        self, experts: Sequence[Expert], activation: Activation = Activation.IDENTITY, limit: float = 0.0
    ) -> TorchGroupedLinear:
        def biases(side: Sequence[Matrix]) -> Tensor | None:
            return self.put(np.stack([matrix.read_bias() for matrix in side])) if side[0].bias else None

        sides = zip(*(expert.matrices for expert in experts), strict=True)
        return TorchGroupedLinear([(self._stack(side), biases(side)) for side in sides], activation, limit)

    def linear_by_head(self, heads: Sequence[Matrix]) -> Projection[Tensor]:
        return partial(multiply_by_head, self._stack(heads))

    def router(self, router: Router, k: int) -> Callable[[Tensor], TorchRouting]:
        choose = expert_chooser(router, k, partial(self.put, dtype=torch.float32))
        return lambda logits: TorchRouting(*choose(logits.float()), logits.shape[1])

    def assign(self, chosen: Tensor, weights: Tensor, experts: int) -> TorchRouting:
        return TorchRouting(weights, chosen, experts)

    def weighted_sum(self, out: Tensor, x: Tensor, weights: Tensor, y: Tensor | None = None) -> None:
        total = (x.unflatten(0, weights.shape) * weights[..., None]).sum(1)
        out.copy_(total if y is None else total + y)

    def _stack(self, matrices: Sequence[Matrix]) -> TorchWeights:
        forms = [format_of(matrix, self._weights) for matrix in matrices]
        if len({replace(form, order_bytes=b"") if isinstance(form, CodedFormat) else form for form in forms}) > 1:
            names = ", ".join(sorted({form.name for form in forms}))
            raise StartupError(
                f"{matrices[0].weight.name} and its fellow experts are stored in different forms ({names}), which "
                "torch can't multiply at once: choose one with --weights"
            )
        loaded = (self._load([matrix], form) for matrix, form in zip(matrices, forms, strict=True))
        return TorchWeights.stack(loaded, len(matrices))

    def _load(self, matrices: Sequence[Matrix], form: WeightFormat) -> TorchWeights:
        weights = TorchWeights.load(matrices, form, self._rounder, self.device)
        self.weight_bytes += weights.nbytes
        return weights

    def norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> Projection[Tensor]:
        """A norm that computes in float32, whatever the activations' type."""
        gains, shape = self.put(weight, torch.float32), (len(weight),)
        offsets = None if bias is None else self.put(bias, torch.float32)

        def project(out: Tensor, x: Tensor) -> None:
            runs = x.unflatten(1, (x.shape[1] // len(weight), *shape)).float()
            if centered:
                runs = functional.layer_norm(runs, shape, gains, offsets, epsilon)
            else:
                runs = functional.rms_norm(runs, shape, gains, epsilon)
                runs = runs if offsets is None else runs + offsets
            out.copy_(runs.flatten(1))

        return project

    def rotation(self, positions: Ints, frequencies: Floats, scale: float, axes: Ints | None = None) -> Tensor:
        """[2, T, 1, turned]: the factors of each dimension, and of its partner."""
        angles = (positions[:, None] if axes is None else positions[axes].T).astype(np.float32) * frequencies
        cosines, sines = np.cos(angles), np.sin(angles)
        return self.put(np.block([[[cosines, cosines]], [[-sines, sines]]])[:, :, None] * np.float32(scale))

    def cache_bytes(self, layout: CacheLayout, dtype: str) -> int:
        return (
            (1 if layout.latent else 2)
            * layout.layers
            * layout.heads
            * layout.dim
            * int(getattr(torch, dtype).itemsize)
        )

    def cache(self, layout: CacheLayout, blocks: int, dtype: str | None = None) -> TorchCache:
        return TorchCache(layout, blocks, getattr(torch, dtype) if dtype else self.dtype, self.device, self.put)

    def states(self, layout: StateLayout, slots: int) -> TorchStates:
        return TorchStates(layout, slots, self.device, self.put)
