"""Small inputs for every Triton kernel. A case runs on any backend of tensors, so torch's is the kernels' reference."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch import Tensor

from tprank.backends.interface import AttentionMetadata, AttentionParams, CacheLayout, Expert
from tprank.backends.torch.backend import TorchBackend
from tprank.backends.torch.kv_cache import TorchCache
from tprank.batch import Floats
from tprank.kernels.interface import Activation, Router
from tprank.weights.matrix import Matrix
from tprank.weights.tensors import LoadedTensor

Case = Callable[[TorchBackend, slice], Tensor]
"""It computes some of its rows, from the same inputs whichever they are."""

WHOLE = slice(None)


class Inputs:
    """Random values that every float type holds exactly, in the same order each time."""

    def __init__(self, backend: TorchBackend) -> None:
        self._backend, self._random = backend, np.random.default_rng(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Floats:
        steps = (32 * self._random.standard_normal(shape, np.float32)).round().clip(-255, 255)
        return np.asarray(steps * 2.0 ** round(np.log2(scale / 32)), np.float32)

    def buffer(self, rows: int, columns: int, wanted: slice = WHOLE) -> Tensor:
        values = self.normal(rows, columns)[wanted]
        buffer = self._backend.empty(*values.shape)
        buffer.copy_(self._backend.upload(values))
        return buffer

    def matrix(self, outputs: int, inputs: int, has_bias: bool) -> Matrix:
        weight, bias = (
            LoadedTensor("sample", Path(), 0, values.nbytes, "float32", values.shape, values)
            for values in (self.normal(outputs, inputs, scale=inputs**-0.5), self.normal(outputs))
        )
        return Matrix.whole(weight, bias if has_bias else None)


@dataclass(frozen=True)
class LinearCase:
    rows: int
    outputs: int
    inputs: int
    activation: Activation = Activation.IDENTITY
    gated: bool = False
    has_bias: bool = False
    precise: bool = False  # its result is float32

    def __call__(self, backend: TorchBackend, wanted: slice) -> Tensor:
        inputs = Inputs(backend)
        matrices = [inputs.matrix(self.outputs, self.inputs, self.has_bias) for _ in range(1 + self.gated)]
        x = inputs.buffer(self.rows, self.inputs, wanted)
        out = backend.empty(len(x), self.outputs, precise=self.precise)
        backend.linear(matrices, self.activation, gated=self.gated)(out, x)
        return out


@dataclass(frozen=True)
class ByHeadCase:
    rows: int
    heads: int
    outputs: int
    inputs: int

    def __call__(self, backend: TorchBackend, wanted: slice) -> Tensor:
        inputs = Inputs(backend)
        project = backend.linear_by_head([inputs.matrix(self.outputs, self.inputs, False) for _ in range(self.heads)])
        x = inputs.buffer(self.rows, self.heads * self.inputs, wanted).reshape(-1, self.inputs)
        out = backend.empty(len(x), self.outputs)
        project(out, x)
        return out.reshape(-1, self.heads * self.outputs)


@dataclass(frozen=True)
class MixtureCase:
    rows: int
    experts: int
    k: int
    width: int
    inner: int
    router: Router = Router()  # noqa: RUF009
    has_biases: bool = False  # in the router and in the experts
    limit: float = 0.0

    def __call__(self, backend: TorchBackend, wanted: slice) -> Tensor:
        inputs, router = Inputs(backend), self.router
        if self.has_biases:
            router = router._replace(
                bias=inputs.normal(self.experts, scale=0.125), expert_scales=inputs.normal(self.experts)
            )

        def experts(sides: int, outputs: int, depth: int) -> list[Expert]:
            return [
                Expert([inputs.matrix(outputs, depth, self.has_biases) for _ in range(sides)])
                for _ in range(self.experts)
            ]

        gate_up = backend.grouped_linear(experts(2, self.inner, self.width), Activation.SILU, self.limit)
        down = backend.grouped_linear(experts(1, self.width, self.inner))
        logits = inputs.buffer(self.rows, self.experts, wanted).float()
        x, out = (inputs.buffer(self.rows, self.width, wanted) for _ in range(2))
        hidden, results = (backend.empty(len(x) * self.k, columns) for columns in (self.inner, self.width))
        routing = backend.router(router, self.k)(logits)
        gate_up(hidden, x, routing)
        down(results, hidden, routing)
        backend.weighted_sum(out, results, routing.weights, out)
        return out


@dataclass(frozen=True)
class NormCase:
    rows: int
    width: int
    runs: int = 1
    centered: bool = False  # and with a bias

    def __call__(self, backend: TorchBackend, wanted: slice) -> Tensor:
        inputs = Inputs(backend)
        bias = inputs.normal(self.width) if self.centered else None
        norm = backend.norm(inputs.normal(self.width), bias, 1e-5, self.centered)
        x = inputs.buffer(self.rows, self.runs * self.width, wanted)
        norm(x, x)
        return x


@dataclass(frozen=True)
class AttentionCase:
    """Some rows of one sequence, whose earlier positions lie in scattered blocks. All other slots hold NaN."""

    rows: int
    context: int
    dim: int
    latent: bool = False
    heads: int = 5
    group: int = 3
    offset: int = 1
    turned: int = 16  # of a head's dimensions
    window: int = 0
    softcap: float = 0.0
    bias: bool = False
    relative: bool = False
    sinks: bool = False
    kv_dtype: str | None = None

    def __call__(self, backend: TorchBackend, wanted: slice) -> Tensor:
        inputs, length, blocks = Inputs(backend), self.context + self.rows, (self.context + self.rows) // 8 + 2
        group, offset = (self.heads, 0) if self.latent else (self.group, self.offset)
        kv_heads = -(-(self.heads + offset) // group)
        layout = CacheLayout(1, kv_heads, self.dim, self.latent, min(group, self.heads))
        cache = backend.cache(layout, blocks, self.kv_dtype)
        table = np.arange(blocks - 1, 0, -2, dtype=np.int32)[None]
        everything = AttentionMetadata.causal(np.arange(length, dtype=np.int32), np.array([0, length]), table)
        seen = everything.slot_mapping[max(0, self.context + 1 - self.window) if self.window else 0 : self.context]
        (slots,) = cast(TorchCache, cache).slots.fill_(torch.nan)
        slots[backend.put(seen)] = backend.put(inputs.normal(len(seen), *slots.shape[1:]), slots.dtype)

        rows = replace(everything[np.arange(self.context, length, dtype=np.int32)], window=self.window)
        qkv = inputs.buffer(self.rows, (self.heads + slots.shape[1]) * self.dim)
        frequencies = 0.5 ** np.arange(min(self.turned, self.dim) // 2, dtype=np.float32)
        cache.view(rows).store(0, qkv, backend.rotation(rows.positions, frequencies, 1.25) if self.turned else None)

        params = AttentionParams(
            *(group, offset, self.dim**-0.5, self.window, self.softcap),
            bias=inputs.buffer(self.heads, 2 * length) if self.bias else None,
            origin=length - 1 if self.relative else None,
            sinks=inputs.buffer(1, self.heads) if self.sinks else None,
        )
        queries = qkv[wanted, : self.heads * self.dim]
        out = backend.empty(*queries.shape)
        cache.view(rows[np.arange(self.rows, dtype=np.int32)[wanted]]).attend(0, out, queries, params)
        return out
