"""Recurrent states in torch. A sequence's rows are taken a chunk at a time, by matmuls."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tprank.backends.interface import Filters, ScanParams, StateCache, StateLayout, StateMetadata, StateView
from tprank.batch import Floats, Indices, Ints
from tprank.kernels.tensors import ACTIVATIONS

CHUNK = 64
"""The most rows of a sequence that are taken at once. A chunk's work grows as the square of this."""


class _Chunks(NamedTuple):
    """A chunk of each of S sequences, padded to L rows with its last."""

    rows: Tensor  # [S, L]
    lengths: Tensor  # [S]
    own: Tensor  # which of the S * L are no padding
    slots: Tensor  # [S]
    saved: Tensor  # the slots that are then copied
    saves: Tensor  # and where to


class TorchStates(StateCache[Tensor]):
    def __init__(
        self,
        layout: StateLayout,
        slots: int,
        device: torch.device,
        put: Callable[[Indices], Tensor],
        constant: Callable[[Floats], Tensor],
    ) -> None:
        self.inputs, self.matrices = (
            torch.empty((layout.layers, slots, *shape), dtype=torch.float32, device=device)
            for shape in (layout.inputs, layout.matrices)
        )
        self.put, self.constant = put, constant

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
        return self._cache.put(self._metadata.slots[self._metadata.positions == 0])

    @cached_property
    def _turns(self) -> list[_Chunks]:
        """Every sequence's first chunk, then its second, and so on. A chunk ends wherever its state is saved."""
        _, slots, saves = self._metadata
        numbers, begins_sequence = np.arange(len(slots)), np.diff(slots, prepend=-1) != 0
        begins_run = begins_sequence | np.roll(saves >= 0, 1)
        firsts = np.flatnonzero((numbers - np.maximum.accumulate(numbers * begins_run)) % CHUNK == 0)
        lengths, chunk_numbers = np.diff(firsts, append=len(slots)), np.arange(len(firsts))
        places = chunk_numbers - np.maximum.accumulate(chunk_numbers * begins_sequence[firsts])
        turns = 2 * places + (lengths > 1)  # a decoded token isn't padded to a prompt's chunk
        return [self._chunks(firsts[turns == turn], lengths[turns == turn]) for turn in np.unique(turns)]

    def _chunks(self, firsts: Indices, lengths: Indices) -> _Chunks:
        _, slots, saves = self._metadata
        places, lasts = np.arange(lengths.max()), firsts + lengths - 1
        rows, own = np.minimum(firsts[:, None] + places, lasts[:, None]), np.flatnonzero(places < lengths[:, None])
        saving = lasts[saves[lasts] >= 0]
        return _Chunks(*map(self._cache.put, (rows, lengths, own, slots[firsts], slots[saving], saves[saving])))

    def _run(self, states: Tensor, out: Tensor, step: Callable[[Tensor, _Chunks], tuple[Tensor, Tensor]]) -> None:
        """`step` gives the states after some chunks, and their results [S, L, columns]."""
        if not out.numel():
            return
        states.index_fill_(0, self._fresh, 0)
        for chunks in self._turns:
            states[chunks.slots], result = step(states[chunks.slots], chunks)
            out[chunks.rows.flatten()[chunks.own]] = result.flatten(0, 1)[chunks.own].to(out.dtype)
            if len(chunks.saves):
                states[chunks.saves] = states[chunks.saved]

    def convolve(self, layer: int, out: Tensor, x: Tensor, filters: Filters) -> None:
        weights = self._cache.constant(filters.weights)
        bias = 0 if filters.bias is None else self._cache.constant(filters.bias)

        def step(state: Tensor, chunks: _Chunks) -> tuple[Tensor, Tensor]:
            inputs = torch.cat([state, x[chunks.rows].float()], dim=1)
            sums = (inputs.unfold(1, len(weights), 1) * weights.T).sum(-1)
            latest = chunks.lengths[:, None] + torch.arange(len(weights) - 1, device=x.device)
            return inputs.gather(1, latest[..., None].expand_as(state)), ACTIVATIONS[filters.activation](sums + bias)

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
        states = self._cache.matrices[layer]
        _, heads, key_dim, value_dim = states.shape
        rate, bias, least, most, skip = self._cache.constant(params.constants)[..., None, None].unbind(1)
        readers = (torch.arange(heads, device=out.device) + params.offset) // params.group

        def step(state: Tensor, chunks: _Chunks) -> tuple[Tensor, Tensor]:
            def by_head(x: Tensor, dim: int) -> Tensor:
                return x[chunks.rows].float().view(*chunks.rows.shape, -1, dim).transpose(1, 2)

            is_own = (torch.arange(chunks.rows.shape[1], device=out.device) < chunks.lengths[:, None])[:, None, :, None]
            value = by_head(values, value_dim)
            own_step = functional.softplus(by_head(steps, 1) + bias).clamp(least, most) * is_own
            gain = own_step if betas is None else by_head(betas, 1).sigmoid() * is_own
            query, key = (by_head(each, key_dim)[:, readers] for each in (queries, keys))
            state, result = _scan_chunk(state, query, key, value, -rate * own_step, gain, is_delta=betas is not None)
            return state, (result + skip * value).transpose(1, 2).flatten(2)

        self._run(states, out, step)


def _scan_chunk(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, gain: Tensor, *, is_delta: bool
) -> tuple[Tensor, Tensor]:
    """`Kernels.scan` on L rows at once, without the skip. All but the state are [S, heads, L, their size].

    Row s adds outer(key[s], update[s]) to the state, and row t finds that multiplied by decay[t, s].
    """
    rows = key.shape[2]
    decay = log_decay.expand(-1, -1, -1, rows).tril(-1).cumsum(2).exp().tril()
    state_decay = log_decay.cumsum(2).exp()
    if is_delta:  # a row's update is less what the state, with the chunk's earlier updates, holds for its key
        earlier = (gain * (key @ key.mT) * decay).tril(-1)
        update = gain * (value - state_decay * (key @ state))
        if rows > 1:
            update = torch.linalg.solve_triangular(earlier, update, upper=False, unitriangular=True)
    else:
        update = gain * value
    result = state_decay * (query @ state) + ((query @ key.mT) * decay) @ update
    return state_decay[:, :, -1:] * state + (key.mT * decay[:, :, -1:]) @ update, result
