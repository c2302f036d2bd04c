"""Qwen2, which is Llama with biases, and Qwen3, which norms each head's query and key. Each is dense or a MoE."""

import copy
from collections.abc import Iterator
from dataclasses import replace

from tprank.kernels.interface import Router
from tprank.layers.context import MixerSpec
from tprank.layers.moe import MoESpec
from tprank.models import options
from tprank.models.builder import moe
from tprank.models.families.llama import LlamaBuilder
from tprank.models.options import Config
from tprank.models.spec import DecoderSpec
from tprank.weights.checkpoint import Checkpoint


def qwen2(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder = LlamaBuilder(config, checkpoint)
    return builder.decoder(builder.layers(builder.attentions(bias=True, output_bias=False), builder.mlps()))


def qwen3(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder = LlamaBuilder(config, checkpoint)
    attentions = builder.attentions(bias=config.attention_bias, head_norms=True)
    return builder.decoder(builder.layers(attentions, builder.mlps()))


def qwen2_moe(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    config = copy.copy(config)
    config.sliding_window = config.sliding_window or None  # transformers makes it 0 if it is not in use
    builder = LlamaBuilder(config, checkpoint)
    attentions = builder.attentions(bias=config.qkv_bias, output_bias=False)
    return builder.decoder(builder.layers(attentions, mlps_or_moes(builder, has_shared_expert=True)))


def qwen3_moe(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder = LlamaBuilder(config, checkpoint)
    attentions = builder.attentions(bias=config.attention_bias, head_norms=True, windows_by_layer=False)
    return builder.decoder(builder.layers(attentions, mlps_or_moes(builder, has_shared_expert=False)))


def mlps_or_moes(builder: LlamaBuilder, *, has_shared_expert: bool) -> Iterator[MixerSpec]:
    config, step = builder.config, options.count(builder.config, "decoder_sparse_step")
    for layer, name in enumerate(builder.names):
        if layer in config.mlp_only_layers or not config.num_experts or (layer + 1) % step:
            yield builder.mlp(name)
        else:
            yield mixture(builder, name, Router(normalise=config.norm_topk_prob), has_shared_expert=has_shared_expert)


def mixture(builder: LlamaBuilder, layer: str, router: Router, *, has_shared_expert: bool) -> MoESpec:
    config = builder.config
    spec = moe(config, builder.modules, f"{layer}.mlp", config.num_experts, config.moe_intermediate_size, router)
    if not has_shared_expert:
        return spec
    shared = builder.expert(f"{layer}.mlp.shared_expert", config.shared_expert_intermediate_size)
    gate = replace(builder.modules.linear(f"{layer}.mlp.shared_expert_gate", 1), precise=True)
    return replace(spec, shared=shared, shared_gate=gate)
