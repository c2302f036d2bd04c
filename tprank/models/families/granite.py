"""Granite, dense or a MoE: Llama with multipliers on its embeddings, scores, branches and logits."""

from collections.abc import Iterable
from dataclasses import replace

from tprank.kernels.interface import Router
from tprank.layers.context import MixerSpec
from tprank.models import options
from tprank.models.builder import moe
from tprank.models.families.llama import LlamaBuilder
from tprank.models.options import Config
from tprank.models.spec import DecoderSpec
from tprank.weights.checkpoint import Checkpoint

_MOE_NAMES = {
    r"input_linear\.weight": "experts.gate_up_proj",
    r"output_linear\.weight": "experts.down_proj",
    r"\.router(\.layer)?\.": ".gate.",
}


def granite(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder = LlamaBuilder(config, checkpoint)
    return _decoder(builder, builder.mlps(bias=config.mlp_bias))


def granitemoe(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder, sizes = (
        LlamaBuilder(config, checkpoint.renamed(_MOE_NAMES)),
        (config.num_local_experts, config.intermediate_size),
    )
    moes = (moe(config, builder.modules, f"{name}.block_sparse_moe", *sizes, Router()) for name in builder.names)
    return _decoder(builder, moes)


def _decoder(builder: LlamaBuilder, mlps: Iterable[MixerSpec]) -> DecoderSpec:
    config = builder.config
    options.require_no_window(config)
    if not config.logits_scaling:
        options.refuse("logits_scaling", config.logits_scaling, "the logits are divided by it")
    plain = builder.attentions(bias=config.attention_bias)
    attentions = [replace(attention, scale=config.attention_multiplier) for attention in plain]
    layers = builder.layers(attentions, mlps, scale=config.residual_multiplier)
    spec = builder.decoder(layers, embedding_scale=config.embedding_multiplier)
    return replace(spec, transformer=spec.transformer.scaled(1 / config.logits_scaling))
