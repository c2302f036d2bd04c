"""Qwen2, which is Llama with biases, and Qwen3, which norms each head's query and key, dense or MoE."""

from tprank.layers.context import MixerSpec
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


def qwen3_moe(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder, count = LlamaBuilder(config, checkpoint), config.num_experts

    def mlp(layer: int, name: str) -> MixerSpec:
        if layer in config.mlp_only_layers or not count or (layer + 1) % config.decoder_sparse_step:
            return builder.mlp(name)
        return moe(config, builder.modules, f"{name}.mlp", count, config.moe_intermediate_size, config.norm_topk_prob)

    attentions = builder.attentions(bias=config.attention_bias, head_norms=True, windows_by_layer=False)
    return builder.decoder(builder.layers(attentions, (mlp(*layer) for layer in enumerate(builder.names))))
