"""T5 and Flan-T5: RMS norms, unscaled scores, and a learned bias for each distance between two tokens."""

from typing import Any

from tprank.layers.attention import AttentionSpec
from tprank.layers.context import MixerSpec
from tprank.layers.rotary import PositionBias
from tprank.models import options
from tprank.models.builder import SpecBuilder
from tprank.models.options import Config
from tprank.models.resolved import table
from tprank.models.spec import (
    UNBOUNDED,
    DecoderSpec,
    EncoderDecoderSpec,
    InputEmbeddingSpec,
    LayerSpec,
    TransformerSpec,
)
from tprank.weights.checkpoint import Checkpoint

TRAINED_CONTEXT = 512


def t5(config: Config, checkpoint: Checkpoint) -> EncoderDecoderSpec:
    builder = SpecBuilder(checkpoint, config.d_model, config.layer_norm_epsilon)
    source, target, head = builder.shared_tables(config, "shared", "encoder.embed_tokens", "decoder.embed_tokens")
    encoder = _transformer(config, builder, "encoder", config.num_layers)
    decoder = _transformer(config, builder, "decoder", config.num_decoder_layers)
    if config.scale_decoder_outputs:
        decoder = decoder.scaled(config.d_model**-0.5)
    context = getattr(config, "n_positions", None) or TRAINED_CONTEXT
    writer = DecoderSpec(InputEmbeddingSpec(target), decoder, head, context, stretches_to=UNBOUNDED)
    return EncoderDecoderSpec(InputEmbeddingSpec(source), encoder, writer)


def _transformer(config: Config, builder: SpecBuilder, side: str, layers: int) -> TransformerSpec:
    decodes, inner = side == "decoder", config.num_heads * config.d_kv
    bias, activation = _bias(config, builder, side), options.activation(config, "dense_act_fn")
    up, gate = ("wi_1", "wi_0") if config.is_gated_act else ("wi", "")

    def attention(name: str, bias: PositionBias | None) -> AttentionSpec:
        query, key, value = (builder.linear(f"{name}.{part}", inner) for part in "qkv")
        return AttentionSpec(query, key, value, builder.linear(f"{name}.o", inputs=inner), config.d_kv, 1.0, bias=bias)

    def layer_spec(name: str) -> LayerSpec:
        mixers: list[MixerSpec] = [attention(f"{name}.0.SelfAttention", bias)]
        if decodes:
            mixers.append(attention(f"{name}.1.EncDecAttention", None).to_source())
        mixers.append(builder.mlp(f"{name}.{len(mixers)}.DenseReluDense", up, "wo", config.d_ff, activation, gate))
        return builder.layer(name, *((f"{index}.layer_norm", mixer) for index, mixer in enumerate(mixers)))

    specs = [layer_spec(f"{side}.block.{layer}.layer") for layer in range(layers)]
    return TransformerSpec(specs, builder.norm(f"{side}.final_layer_norm"))


def _bias(config: Config, builder: SpecBuilder, side: str) -> PositionBias:
    """The first layer's bias, which serves the whole transformer."""
    buckets, reach = config.relative_attention_num_buckets, config.relative_attention_max_distance
    builder.checkpoint.dismiss(r"EncDecAttention\.relative_attention_bias")  # the first checkpoints have one, unused

    if reach <= buckets // 2:
        options.refuse("relative_attention_max_distance", reach, f"it must be more than half of the {buckets} buckets")

    def by_distance() -> Any:
        import torch
        from transformers.models.t5.modeling_t5 import T5Attention

        distances = torch.arange(-reach, reach + 1)
        return T5Attention._relative_position_bucket(distances, side == "encoder", buckets, reach).numpy()

    name = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"
    return builder.bucketed_bias(name, buckets, config.num_heads, table(config, f"{side} buckets", by_distance))
