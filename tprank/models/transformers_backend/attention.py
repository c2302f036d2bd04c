"""A module's attention, routed to the paged cache and split by heads.

A step's rows go through the module as one sequence with their own positions. Attention is the only place where rows may
meet, and here they are told apart again.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import AttentionInterface, AttentionMaskInterface

from tprank.backends.interface import AttentionParams, Buffer, CacheLayout, CacheView
from tprank.models.transformers_backend.buffers import from_torch, to_torch
from tprank.models.transformers_backend.stock import Unfit
from tprank.models.transformers_backend.swaps import Gatherer
from tprank.parallel.partition import HeadShare

NAME = "tprank"
OWN_MASKING = "its attention applies the mask itself, not through transformers' AttentionInterface"


@dataclass(frozen=True)
class Window:
    """Stands in for a mask. A model that does anything to it but pass it on fails, and is refused."""

    size: int

    def __getitem__(self, index: object) -> "Window":
        """Only slices that keep everything, as Gemma 4 takes before the layers that share their keys."""
        if any(part not in (slice(None), slice(0, None)) for part in (index if isinstance(index, tuple) else [index])):
            raise Unfit(OWN_MASKING)
        return self


class PagedAttention:
    """The nth call of a forward uses the cache's nth layer. Until there is a cache, it only notes the calls' shapes."""

    def __init__(self, gather: Gatherer) -> None:
        self._gather = gather
        self._shapes: list[tuple[HeadShare, int]] = []
        self._cache: CacheView | None = None
        self._calls = 0

    def attach(self, model: Any) -> None:
        for module in model.modules():
            module.tprank_attention = self
            if hasattr(getattr(module, "config", None), "_attn_implementation"):
                module.config._attn_implementation = NAME

    def survey(self) -> tuple[HeadShare, CacheLayout]:
        """The heads and the cache's layout, as one forward has shown them. Smaller layers are padded with zeros."""
        if not self._shapes:
            raise Unfit("it has no attention that goes through transformers' AttentionInterface")
        heads, dim = max(len(share.kv_heads) for share, _ in self._shapes), max(dim for _, dim in self._shapes)
        self._layout = CacheLayout(len(self._shapes), heads, dim)
        return self._shapes[0][0], self._layout

    def begin(self, cache: CacheView) -> None:
        self._cache, self._calls = cache, 0

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, window: int, scale: float, softcap: float, sinks: Tensor | None
    ) -> Tensor:
        """From [1, heads, T, dim] to [1, T, heads, the values' dim]."""
        ctx, (_, heads, rows, dim), width = self._gather.ctx, query.shape, value.shape[-1]
        if len(query) != 1 or key.shape[2] != rows or value.shape[1] != key.shape[1]:
            raise Unfit("its attention doesn't have one key and one value for each token")
        share = HeadShare.of(heads, key.shape[1], ctx.rank, ctx.shares)
        if self._cache is None:
            self._shapes.append((share, max(dim, width)))
            return query.new_zeros(1, rows, heads, width)
        cache, layout, layer, count = self._cache, self._layout, self._calls, len(share.heads)
        self._calls += 1

        def mine(tensor: Tensor, owned: range, padded: int) -> Tensor:
            part = tensor[0, owned.start : owned.stop]
            spare = (0, layout.dim - part.shape[-1], 0, 0, 0, padded - len(part))
            return (functional.pad(part, spare) if any(spare) else part).transpose(0, 1)

        parts = mine(query, share.heads, count), *(mine(each, share.kv_heads, layout.heads) for each in (key, value))
        qkv = from_torch(ctx.backend, torch.cat(parts, dim=1).flatten(1))
        out = ctx.backend.empty(rows, count * layout.dim)
        cache.store(layer, qkv, None)
        params = AttentionParams[Buffer](share.group, share.heads.start % share.group, scale, window, softcap)
        if sinks is not None:
            own = sinks.view(1, heads)[:, share.heads.start : share.heads.stop]
            params = replace(params, sinks=from_torch(ctx.backend, own.detach()))
        cache.attend(layer, out, qkv[:, : count * layout.dim], params)
        if width < layout.dim:
            padded = to_torch(out).view(rows, count, layout.dim)
            out = from_torch(ctx.backend, padded[..., :width].flatten(1))
        return self._gather(out, ctx.partition(heads * width, unit=width)).view(1, rows, heads, width)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Window):
        raise Unfit("it makes its own attention mask")
    scale = query.shape[-1] ** -0.5 if scaling is None else float(scaling)
    return module.tprank_attention(
        query, key, value, attention_mask.size, scale, softcap or 0.0, options.get("s_aux")
    ), None


def _mask(local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Window:
    if use_vmap:  # transformers asks for it when a model adds rules to a mask
        raise Unfit("it adds rules of its own to the attention mask")
    return Window(local_size or 0)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
