"""A model's config in small: the same layers and settings, but narrow, and with every window within a probe's reach."""

import math
import re
from typing import Any

import torch

from tprank.models.options import Config

VOCABULARY = 301
REACH = 11
"""The length of a window, a chunk, or any other number of positions past which attention changes."""

_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads", "attention_heads")
_BY_HEADS = re.compile(r"hidden_size|n_embe?d|d_model|embedding_size|word_embed_proj_dim|encoder_attention_heads")
_KV_HEADS = re.compile(r"(\w+_)?(key_value_heads|kv_heads|kv_n_heads|query_groups)")
_REACHES = re.compile(r"\w*(window|chunk_size)\w*|floor_scale|index_topk|index_top_k")
_CEILINGS = {
    re.compile(r"\w*(intermediate_size\w*|ffn_dim|ffn_hidden_size|n_inner|dff|d_ff|mlp_dim|lora_rank)"): 48,
    re.compile(r"(n|num|moe_num|num_local|n_routed|zero)_experts?(_num)?"): 8,
    re.compile(r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts|n_group"): 2,
    re.compile(r"topk_group"): 1,
    re.compile(r"\w*vocab_size\w*"): VOCABULARY,
}


def miniature(config: Config, heads: int | None) -> Config:
    """A config with so many heads of the original size. Without `heads`, only windows and caps are made small."""
    small = type(config).from_dict(shrunk(config.to_dict(), heads))
    small.name_or_path = config.name_or_path  # where its code is, if it brings any
    return small


def shrunk(fields: dict[Any, Any], heads: int | None) -> dict[Any, Any]:
    before = next((fields[name] for name in _HEADS if type(fields.get(name)) is int), 0)
    small = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            value = shrunk(value, heads)
        elif not isinstance(name, str):
            pass
        elif "softcap" in name and isinstance(value, int | float) and value:
            value = type(value)(2)
        elif type(value) is int and _REACHES.fullmatch(name) and "layer" not in name and "pattern" not in name:
            value = min(value, REACH)
        elif heads and isinstance(value, list):
            value = [_narrowed(name, item, before, heads) for item in value]
        elif heads:
            value = _narrowed(name, value, before, heads)
        small[name] = value
    small.pop("quantization_config", None)
    return small


def _narrowed(name: str, value: Any, before: int, heads: int) -> Any:
    if type(value) is not int:
        return value
    if name.endswith(("token_id", "token_index")):
        return min(value, VOCABULARY - 1)
    if before > heads and (name in _HEADS or _BY_HEADS.fullmatch(name)):
        return max(1, value * heads // before)
    if before > heads and _KV_HEADS.fullmatch(name):
        return heads if value == before else min(value, heads // 2)
    return min([value, *(ceiling for pattern, ceiling in _CEILINGS.items() if pattern.fullmatch(name))])


@torch.no_grad()
def randomise(model: Any, seed: int) -> None:
    """A fresh model's small weights, zero biases and unit norms would hide faults."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim >= 2:
            parameter.copy_(noise / math.sqrt(parameter.shape[-1]))
        elif parameter.is_floating_point():
            parameter.copy_(noise * 0.2 + (0 if name.endswith("bias") else 1))
