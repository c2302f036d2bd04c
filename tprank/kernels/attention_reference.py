"""The part of reference.py that rotates, writes and reads the KV cache."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from tprank.batch import Floats, Ints
from tprank.kernels.interface import PANEL, STORAGE, Pages, ScaledPages, Stored, panels_for
from tprank.kernels.tensors import as_tensor

SEGMENT = 512
"""The positions of which the kernel takes one softmax."""


class _Half(NamedTuple):
    """A view of a cache's keys or of its values."""

    vectors: torch.Tensor  # [heads, blocks, 16, dim]
    scales: torch.Tensor | None  # [heads, blocks, 16]

    def write(self, slots: Ints, new: torch.Tensor) -> bool:
        """Store new [T, heads, dim], and say whether float16 overflowed."""
        where, new = (slice(None), as_tensor(slots // PANEL), as_tensor(slots % PANEL)), new.transpose(0, 1)
        if self.scales is not None:
            extent = new.abs().amax(-1, keepdim=True).clamp(min=2.0**-100)
            self.scales[where] = torch.where(extent.isfinite(), extent / torch.tensor(127.0), torch.nan)[..., 0]
            new = torch.where(extent.isfinite(), (new * (torch.tensor(127.0) / extent)).round(), 0)
        new = new.to(self.vectors.dtype)
        overflowed = new.dtype == torch.float16 and bool(new.isinf().any())
        self.vectors[where] = new.masked_fill(new.isinf(), torch.nan) if overflowed else new
        return overflowed

    def read(self, blocks: Ints) -> torch.Tensor:
        """[heads, positions, dim], in float32."""
        vectors = self.vectors[:, as_tensor(blocks)].float()
        return (vectors if self.scales is None else vectors * self.scales[:, as_tensor(blocks), :, None]).flatten(1, 2)


def _by_token(keys: Pages | None, values: Pages) -> list[_Half]:
    """The keys and the values, or the latents alone."""

    def half(pages: Pages) -> _Half:
        return _Half(*map(as_tensor, pages)) if isinstance(pages, ScaledPages) else _Half(as_tensor(pages), None)

    if keys is None:
        return [half(values)]
    (key_pages, key_scales), (value_pages, value_scales) = half(keys), half(values)
    return [_Half(key_pages.mT, key_scales), _Half(value_pages[..., : key_pages.shape[2]], value_scales)]


def rotation(out: Floats, positions: Ints, frequencies: Floats, scale: float, /) -> None:
    angles = torch.outer(as_tensor(positions).float(), as_tensor(frequencies))
    as_tensor(out).copy_(torch.cat([angles.cos(), angles.sin()], dim=1) * scale)


def rotate_and_store(qkv: Floats, rotation: Floats | None, slots: Ints, keys: Pages | None, values: Pages, /) -> bool:
    halves = _by_token(keys, values)
    kv_heads, _, _, dim = halves[0].vectors.shape
    heads = as_tensor(qkv).unflatten(1, (qkv.shape[1] // dim, dim))
    if rotation is not None:
        cosine, sine = as_tensor(rotation)[:, None].chunk(2, dim=-1)
        turned = heads[:, : None if keys is None else heads.shape[1] - kv_heads, : rotation.shape[1]]
        a, b = turned.chunk(2, dim=-1)
        turned[:] = torch.cat([a * cosine - b * sine, b * cosine + a * sine], dim=-1)
    if not kv_heads:
        return False
    new = heads[:, -len(halves) * kv_heads :].split(kv_heads, dim=1)
    overflows = [half.write(slots, own) for half, own in zip(halves, new, strict=True)]
    return any(overflows)


def attend(
    out: Floats,
    queries: Floats,
    keys: Pages | None,
    values: Pages,
    positions: Ints,
    sequences: Ints,
    tables: Ints,
    group: int,
    offset: int,
    scale: float,
    window: int,
    softcap: float = 0.0,
    bias: Floats | None = None,
    shifts: Ints | None = None,
    sinks: Floats | None = None,
    first: int = 0,
    /,
    *,
    nudge: float = 1.0,
) -> None:
    """`nudge` multiplies a weight before it is rounded, which shows the weights that are near a tie."""
    if not out.size:
        return
    halves = _by_token(keys, values)
    dim, rounds = halves[0].vectors.shape[3], halves[0].vectors.dtype == torch.bfloat16
    kv_head = (torch.arange(queries.shape[1] // dim) + offset) // group
    for sequence in np.unique(sequences):
        rows = np.flatnonzero(sequences == sequence)
        stop = int(positions[rows].max()) + 1
        start = max(0, int(positions[rows].min()) + 1 - window) if window else 0
        blocks = tables[sequence, : panels_for(stop)]
        key, value = (half.read(blocks)[kv_head, start:stop] for half in (halves[0], halves[-1]))
        query = as_tensor(queries[rows]).unflatten(1, (-1, dim)).transpose(0, 1)  # [heads, rows, dim]
        age = as_tensor(positions[rows])[:, None] - torch.arange(start, stop)
        scores = (_rounded(query * scale) if rounds else query * scale) @ key.transpose(1, 2)
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        if bias is not None and shifts is not None:
            indices = as_tensor(shifts[rows])[:, None] + torch.arange(start, stop)
            scores = scores + as_tensor(bias)[:, indices.clamp(max=bias.shape[1] - 1)]
        is_early = (torch.arange(start, stop) < first) & (age > 0)
        scores = scores.masked_fill((age < 0) | (age >= (window or stop)) | is_early, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, as_tensor(sinks)[:, None, None].expand(-1, len(rows), 1)], dim=-1)
        weights = scores.softmax(-1)[..., : stop - start]
        weights = _rounded_weights(weights, start, nudge) if rounds else weights
        out[rows] = (weights @ value).transpose(0, 1).flatten(1).numpy()


def _rounded(x: torch.Tensor) -> torch.Tensor:
    return x.bfloat16().float()


def _rounded_weights(weights: torch.Tensor, start: int, nudge: float) -> torch.Tensor:
    """The weights of the positions from `start` on, each rounded as a share of its segment's largest."""
    cuts = list(range(SEGMENT - start % SEGMENT, weights.shape[-1], SEGMENT))
    parts = [(part, part.amax(-1, keepdim=True).clamp(min=1e-30)) for part in weights.tensor_split(cuts, -1)]
    return torch.cat([_rounded(part / largest * nudge) * largest for part, largest in parts], -1)


def select_positions(
    selection: Floats,
    queries: Floats,
    keys: Stored,
    positions: Ints,
    sequences: Ints,
    tables: Ints,
    first: int,
    weights: Floats,
    /,
) -> None:
    wanted = selection.shape[1]
    for row, scores in enumerate(index_scores(queries, keys, positions, sequences, tables, first, weights)):
        best = scores.argsort(descending=True, stable=True)[:wanted].sort().values.numpy()
        selection[row] = min(first, positions[row]) + (best if len(scores) > wanted else np.arange(wanted))


def index_scores(
    queries: Floats, keys: Stored, positions: Ints, sequences: Ints, tables: Ints, first: int, weights: Floats
) -> Iterator[torch.Tensor]:
    """Each row's scores in `select_positions`, from the first position that it sees."""
    for row, seen in enumerate(_latents_by_row(keys, positions, sequences, tables, first)):
        yield as_tensor(weights[row]) @ (as_tensor(queries[row]).view(-1, seen.shape[1]) @ seen.T).relu()


def attend_selected(
    out: Floats,
    selection: Floats,
    queries: Floats,
    latents: Stored,
    positions: Ints,
    sequences: Ints,
    tables: Ints,
    first: int,
    scale: float,
    keys: Stored,
    values: Stored,
    /,
    *,
    nudge: float = 1.0,
) -> None:
    for row, seen in enumerate(_latents_by_row(latents, positions, sequences, tables, first)):
        own = seen[as_tensor(selection[row]).long() - first] if len(seen) > selection.shape[1] else seen
        query = as_tensor(queries[row]).view(-1, own.shape[1]) * scale
        if latents.dtype == STORAGE["bfloat16"]:
            weights = _rounded_weights((_rounded(query) @ own.T).softmax(-1), 0, nudge)
        else:
            weights = (query @ own.T).softmax(-1)
        out[row] = (weights @ own).flatten().numpy()


def _latents_by_row(
    latents: Stored, positions: Ints, sequences: Ints, tables: Ints, first: int
) -> Iterator[torch.Tensor]:
    (half,) = _by_token(None, latents)
    for position, sequence in zip(positions.tolist(), sequences, strict=True):
        yield half.read(tables[sequence, : panels_for(position + 1)])[0, min(first, position) : position + 1]
