"""Mistral, which is Llama with a sliding window, and Mixtral, its MoE."""

from tprank.kernels.interface import Router
from tprank.models.builder import moe
from tprank.models.families.llama import LlamaBuilder
from tprank.models.options import Config
from tprank.models.spec import DecoderSpec
from tprank.weights.checkpoint import Checkpoint


def mistral(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder = LlamaBuilder(config, checkpoint)
    return builder.decoder(builder.layers(builder.attentions(), builder.mlps()))


def mixtral(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder = LlamaBuilder(config, checkpoint.renamed({"block_sparse_moe": "mlp"}))
    count, inner = config.num_local_experts, config.intermediate_size
    moes = (moe(config, builder.modules, f"{name}.mlp", count, inner, Router()) for name in builder.names)
    return builder.decoder(builder.layers(builder.attentions(windows_by_layer=False), moes))
