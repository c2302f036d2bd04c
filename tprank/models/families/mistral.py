"""Mistral, which is Llama with a sliding window; Ministral 3, whose queries grow with the position; and Mixtral."""

from dataclasses import replace

from tprank.kernels.interface import Router
from tprank.layers.rotary import QueryScale
from tprank.models import options
from tprank.models.builder import moe
from tprank.models.families.llama import LlamaBuilder
from tprank.models.options import Config
from tprank.models.spec import DecoderSpec
from tprank.weights.checkpoint import Checkpoint


def mistral(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder = LlamaBuilder(config, checkpoint)
    return builder.decoder(builder.layers(builder.attentions(), builder.mlps()))


def ministral3(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder, rope = LlamaBuilder(config, checkpoint), config.rope_parameters
    beta, period = rope.get("llama_4_scaling_beta"), rope.get("original_max_position_embeddings")
    if not (isinstance(beta, int | float) and isinstance(period, int) and period > 0):
        options.refuse("rope_parameters", rope, "it needs llama_4_scaling_beta and original_max_position_embeddings")
    scale = QueryScale(beta, period)
    attentions = (replace(each, query_scale=scale) for each in builder.attentions(windows_by_layer=False))
    return builder.decoder(builder.layers(attentions, builder.mlps()))


def mixtral(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder = LlamaBuilder(config, checkpoint)
    count, inner = config.num_local_experts, config.intermediate_size
    moes = (moe(config, builder.modules, f"{name}.mlp", count, inner, Router()) for name in builder.names)
    return builder.decoder(builder.layers(builder.attentions(windows_by_layer=False), moes))
