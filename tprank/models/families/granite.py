"""Granite's dense decoder: Llama with multipliers on its embeddings, scores, branches and logits."""

from dataclasses import replace

from tprank.models import options
from tprank.models.families.llama import LlamaBuilder
from tprank.models.options import Config
from tprank.models.spec import DecoderSpec
from tprank.weights.checkpoint import Checkpoint


def granite(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    options.require_no_window(config)
    if not config.logits_scaling:
        options.refuse("logits_scaling", config.logits_scaling, "the logits are divided by it")
    builder = LlamaBuilder(config, checkpoint)
    plain = builder.attentions(bias=config.attention_bias)
    attentions = [replace(attention, scale=config.attention_multiplier) for attention in plain]
    layers = builder.layers(attentions, builder.mlps(bias=config.mlp_bias), scale=config.residual_multiplier)
    spec = builder.decoder(layers, embedding_scale=config.embedding_multiplier)
    return replace(spec, transformer=spec.transformer.scaled(1 / config.logits_scaling))
