"""Recurrent states in torch. All sequences take their first rows together, then their second, and so on."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tprank.backends.interface import Filters, ScanParams, StateCache, StateLayout, StateMetadata, StateView
from tprank.batch import Floats, Indices, Ints
from tprank.kernels.tensors import ACTIVATIONS, convolution_step, scan_step

Put = Callable[[Floats | Indices, torch.dtype | None], Tensor]


class _Turn(NamedTuple):
    """The nth row of each sequence that has one."""

    rows: Tensor
    slots: Tensor
    saved: Tensor  # the slots that are then copied
    saves: Tensor  # and where to


class TorchStates(StateCache[Tensor]):
    def __init__(self, layout: StateLayout, slots: int, device: torch.device, put: Put) -> None:
        self.inputs, self.matrices = (
            torch.empty((layout.layers, slots, *shape), dtype=torch.float32, device=device)
            for shape in (layout.inputs, layout.matrices)
        )
        self.put = put
        self._constants: dict[int, tuple[Floats, Tensor]] = {}

    def constant(self, values: Floats) -> Tensor:
        """A layer's array, which goes to the device once."""
        if id(values) not in self._constants:
            self._constants[id(values)] = values, self.put(values, torch.float32)
        return self._constants[id(values)][1]

    def view(self, metadata: StateMetadata) -> "TorchStateView":
        return TorchStateView(self, metadata)

    def copy_slots(self, copies: Ints) -> None:
        for source, destination in copies.tolist():
            for states in (self.inputs, self.matrices):
                states[:, destination] = states[:, source]


class TorchStateView(StateView[Tensor]):
    def __init__(self, cache: TorchStates, metadata: StateMetadata) -> None:
        self._cache, self._metadata = cache, metadata

    @cached_property
    def _fresh(self) -> Tensor:
        return self._cache.put(self._metadata.slots[self._metadata.positions == 0], None)

    @cached_property
    def _turns(self) -> list[_Turn]:
        _, slots, saves = self._metadata
        firsts = np.flatnonzero(np.diff(slots, prepend=-1))
        lengths, turns = np.diff(firsts, append=len(slots)), []
        for nth in range(lengths.max()):
            rows = firsts[lengths > nth] + nth
            saving = rows[saves[rows] >= 0]
            turns.append(
                _Turn(*(self._cache.put(each, None) for each in (rows, slots[rows], slots[saving], saves[saving])))
            )
        return turns

    def _run(self, states: Tensor, out: Tensor, step: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        if not out.numel():
            return
        states.index_fill_(0, self._fresh, 0)
        for rows, slots, saved, saves in self._turns:
            states[slots], result = step(states[slots], rows)
            out[rows] = result.to(out.dtype)
            if len(saves):
                states[saves] = states[saved]

    def convolve(self, layer: int, out: Tensor, x: Tensor, filters: Filters) -> None:
        weights = self._cache.constant(filters.weights)
        bias = 0 if filters.bias is None else self._cache.constant(filters.bias)

        def step(state: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            state, sums = convolution_step(state, x[rows].float(), weights)
            return state, ACTIVATIONS[filters.activation](sums + bias)

        self._run(self._cache.inputs[layer], out, step)

    def scan(
        self,
        layer: int,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        params: ScanParams,
    ) -> None:
        constants = self._cache.constant(params.constants)

        def step(state: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            query, key, value, own_step = (each[rows].float() for each in (queries, keys, values, steps))
            beta = None if betas is None else betas[rows].float()
            return scan_step(state, query, key, value, own_step, beta, constants, params.group, params.offset)

        self._run(self._cache.matrices[layer], out, step)
