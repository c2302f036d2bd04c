"""Whisper: an encoder-decoder with norms before its branches, whose source is 30 seconds of log-mel features."""

from dataclasses import replace

import numpy as np

from tprank.layers.attention import AttentionSpec
from tprank.layers.context import MixerSpec
from tprank.models import options
from tprank.models.builder import SpecBuilder
from tprank.models.options import Config
from tprank.models.spec import (
    AudioEmbeddingSpec,
    DecoderSpec,
    EncoderDecoderSpec,
    InputEmbeddingSpec,
    LayerSpec,
    TransformerSpec,
)
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.matrix import Matrix
from tprank.weights.views import Rearranged


def whisper(config: Config, checkpoint: Checkpoint) -> EncoderDecoderSpec:
    width, activation = config.d_model, options.activation(config, "activation_function")
    builder = SpecBuilder(checkpoint, width, 1e-5, centered=True, bias=True)

    def attention(name: str, heads: int) -> AttentionSpec:
        parts = (builder.linear(f"{name}.{part}_proj", bias=part != "k") for part in ("q", "k", "v", "out"))
        query, key, value, output = parts
        dim = options.head_dim(width, heads)
        return AttentionSpec(query, key, value, output, dim, dim**-0.5)

    def layer_spec(side: str, name: str) -> LayerSpec:
        heads, inner = getattr(config, f"{side}_attention_heads"), getattr(config, f"{side}_ffn_dim")
        mixers: dict[str, MixerSpec] = {"self_attn": attention(f"{name}.self_attn", heads)}
        if side == "decoder":
            mixers["encoder_attn"] = attention(f"{name}.encoder_attn", heads).to_source()
        mixers["final"] = builder.mlp(name, "fc1", "fc2", inner, activation)
        return builder.layer(name, *((f"{part}_layer_norm", mixer) for part, mixer in mixers.items()))

    def transformer(side: str) -> TransformerSpec:
        names = (f"model.{side}.layers.{layer}" for layer in range(getattr(config, f"{side}_layers")))
        return TransformerSpec([layer_spec(side, name) for name in names], builder.norm(f"model.{side}.layer_norm"))

    hearing = AudioEmbeddingSpec(
        replace(_convolution(checkpoint, "model.encoder.conv1", width, config.num_mel_bins), precise=True),
        replace(_convolution(checkpoint, "model.encoder.conv2", width, width), min_bits=8),
        checkpoint.tensor("model.encoder.embed_positions.weight", config.max_source_positions, width),
    )
    tokens, head = builder.embedding_and_head(config, "model.decoder.embed_tokens", "proj_out")
    positions = replace(builder.table("model.decoder.embed_positions", config.max_target_positions), precise=True)
    writing = InputEmbeddingSpec(tokens, positions)
    decoder = DecoderSpec(writing, transformer("decoder"), head, config.max_target_positions)
    return EncoderDecoderSpec(hearing, transformer("encoder"), decoder)


def _convolution(checkpoint: Checkpoint, name: str, outputs: int, channels: int) -> Matrix:
    """A convolution over three frames, as a matrix whose inputs are those frames side by side."""
    weight = checkpoint.tensor(f"{name}.weight", outputs, channels, 3).reshaped(outputs, 3 * channels)
    by_frame = np.arange(3 * channels).reshape(channels, 3).T.ravel()
    return Matrix.whole(Rearranged.of([weight], columns=by_frame), checkpoint.tensor(f"{name}.bias", outputs))
