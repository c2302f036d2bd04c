"""GPT-2 and GPTBigCode (StarCoder): learned positions, layer norm, and queries, keys and values in one matrix."""

import numpy as np
from numpy.typing import NDArray

from tprank.layers.attention import AttentionSpec
from tprank.layers.mlp import MlpSpec
from tprank.layers.norm import NormSpec
from tprank.models import options
from tprank.models.options import Config
from tprank.models.spec import BlockSpec, DecoderSpec, EntrySpec, StackSpec
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.matrix import Matrix


def gpt2(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    qkv = np.split(np.arange(3 * config.n_embd), 3)
    return _declare(config, checkpoint, qkv, transposed=True, scale_by_layer=config.scale_attn_by_inverse_layer_idx)


def gpt_bigcode(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    width, dim = config.n_embd, _head_dim(config)
    if config.multi_query:
        qkv = np.split(np.arange(width + 2 * dim), [width, width + dim])
    else:  # each head's query, key and value lie together
        qkv = [np.arange(3 * width).reshape(config.n_head, 3, dim)[:, part].ravel() for part in range(3)]
    return _declare(config, checkpoint, qkv)


def _head_dim(config: Config) -> int:
    if config.n_embd % config.n_head:
        options.refuse("n_head", config.n_head, f"it must divide n_embd, {config.n_embd}")
    return int(config.n_embd // config.n_head)


def _declare(
    config: Config,
    checkpoint: Checkpoint,
    qkv: list[NDArray[np.intp]],
    *,
    transposed: bool = False,
    scale_by_layer: bool = False,
) -> DecoderSpec:
    """`qkv` says which outputs of the fused matrix are the queries, the keys and the values."""
    options.require_no_window(config)
    width, dim = config.n_embd, _head_dim(config)
    inner = 4 * width if config.n_inner is None else config.n_inner
    activation = options.activation(config, "activation_function")

    def norm(name: str) -> NormSpec:
        weight, bias = checkpoint.tensor(f"{name}.weight", width), checkpoint.tensor(f"{name}.bias", width)
        return NormSpec(weight, config.layer_norm_epsilon, bias, centered=True)

    def linear(name: str, outputs: int, inputs: int) -> Matrix:
        return Matrix.find(checkpoint, name, outputs, inputs, bias=True, transposed=transposed)

    def block(layer: int) -> BlockSpec:
        name = f"transformer.h.{layer}"
        first, second = norm(f"{name}.ln_1"), norm(f"{name}.ln_2")
        fused = linear(f"{name}.attn.c_attn", sum(map(len, qkv)), width).after(first.weight)
        query, key, value = (fused[outputs] for outputs in qkv)
        scale = (dim**-0.5 if config.scale_attn_weights else 1.0) / (layer + 1 if scale_by_layer else 1)
        attention = AttentionSpec(query, key, value, linear(f"{name}.attn.c_proj", width, width), dim, scale)
        up, down = linear(f"{name}.mlp.c_fc", inner, width), linear(f"{name}.mlp.c_proj", width, inner)
        scales = f"{name}.mlp.act.scales"
        divisors = checkpoint.tensor(scales, inner) if checkpoint.find(scales) else None
        return BlockSpec(first, attention, second, MlpSpec(up.after(second.weight), down, activation, None, divisors))

    embedding, head = options.embedding_and_head(config, checkpoint, "transformer.wte")
    positions = options.table(checkpoint, "transformer.wpe", config.n_positions, width)
    blocks = [block(layer) for layer in range(config.n_layer)]
    stack = StackSpec(blocks, norm("transformer.ln_f"))
    return DecoderSpec(EntrySpec(embedding, positions), stack, head, config.n_positions)
