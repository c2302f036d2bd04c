"""BART and Marian: the first Transformer's layout, with a norm after each branch. They differ in their positions."""

from dataclasses import replace

import numpy as np

from tprank.batch import Floats
from tprank.layers.context import MixerSpec
from tprank.models import options
from tprank.models.builder import SpecBuilder
from tprank.models.families import opt
from tprank.models.options import Config
from tprank.models.pooling.classifier import classifies
from tprank.models.spec import (
    DecoderSpec,
    EncoderDecoderSpec,
    InputEmbeddingSpec,
    LayerSpec,
    TransformerSpec,
)
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.matrix import Matrix

SIDES = ("encoder", "decoder")


def bart(config: Config, checkpoint: Checkpoint) -> EncoderDecoderSpec:
    builder, length = _builder(config, checkpoint), config.max_position_embeddings
    positions = [builder.table(f"model.{side}.embed_positions", length + 2)[2:] for side in SIDES]
    if not classifies(config.architectures):
        return _declare(config, builder, _shared_tables(config, builder), [*positions], embedding_norms=True)
    for field in ("decoder_start_token_id", "eos_token_id"):
        if getattr(config, field) not in range(config.vocab_size):
            options.refuse(field, getattr(config, field), "a BART classifier needs one token of its vocabulary here")
    if config.tie_word_embeddings:
        source, target, _ = _shared_tables(config, builder)
    else:
        source, target = (builder.table(f"model.{side}.embed_tokens", config.vocab_size) for side in SIDES)
    spec = _declare(config, builder, (source, target, target), [*positions], embedding_norms=True)
    return replace(spec, decoder=replace(spec.decoder, has_lm_head=False, pools=True))


def marian(config: Config, checkpoint: Checkpoint) -> EncoderDecoderSpec:
    builder, length = _builder(config, checkpoint), config.max_position_embeddings
    if (size := config.decoder_vocab_size) not in (None, config.vocab_size):
        options.refuse("decoder_vocab_size", size, "source and target need vocabularies of one size")
    if config.share_encoder_decoder_embeddings:
        tables = _shared_tables(config, builder)
    else:
        source = builder.table("model.encoder.embed_tokens", config.vocab_size)
        tables = source, *builder.embedding_and_head(config, "model.decoder.embed_tokens")
    names = [f"model.{side}.embed_positions" for side in SIDES]
    positions = [
        replace(builder.table(name, length), precise=True)
        if checkpoint.find(f"{name}.weight")
        else _sinusoids(length, config.d_model)
        for name in names
    ]
    return _declare(config, builder, tables, positions, embedding_norms=False)


def _builder(config: Config, checkpoint: Checkpoint) -> SpecBuilder:
    return SpecBuilder(checkpoint, config.d_model, 1e-5, centered=True, bias=True)


def _shared_tables(config: Config, builder: SpecBuilder) -> tuple[Matrix, Matrix, Matrix]:
    return builder.shared_tables(config, "model.shared", "model.encoder.embed_tokens", "model.decoder.embed_tokens")


def _declare(
    config: Config,
    builder: SpecBuilder,
    tables: tuple[Matrix, Matrix, Matrix],
    positions: list[Matrix | Floats],
    *,
    embedding_norms: bool,
) -> EncoderDecoderSpec:
    activation = options.activation(config, "activation_function")

    def layer_spec(side: str, name: str) -> LayerSpec:
        heads, inner = getattr(config, f"{side}_attention_heads"), getattr(config, f"{side}_ffn_dim")
        mixers: dict[str, MixerSpec] = {"self_attn": opt.attention(builder, f"{name}.self_attn", heads)}
        if side == "decoder":
            mixers["encoder_attn"] = opt.attention(builder, f"{name}.encoder_attn", heads).to_source()
        mixers["final"] = builder.mlp(name, "fc1", "fc2", inner, activation)
        return builder.layer(name, *((f"{part}_layer_norm", mixer) for part, mixer in mixers.items()))

    def transformer(side: str) -> TransformerSpec:
        names = (f"model.{side}.layers.{layer}" for layer in range(getattr(config, f"{side}_layers")))
        first_norm = builder.norm(f"model.{side}.layernorm_embedding") if embedding_norms else None
        return TransformerSpec.post_norm(first_norm, [layer_spec(side, name) for name in names])

    source, target, head = tables
    if builder.checkpoint.find("final_logits_bias"):
        bias = builder.checkpoint.tensor("final_logits_bias", 1, config.vocab_size).reshaped(-1)
        biased = replace(head, bias=bias)  # a lookup ignores it, so the tables stay tied
        source, target, head = (biased if table is head else table for table in tables)
    scale = config.d_model**0.5 if config.scale_embedding else 1.0
    reading, writing = InputEmbeddingSpec(source, positions[0], scale), InputEmbeddingSpec(target, positions[1], scale)
    decoder = DecoderSpec(writing, transformer("decoder"), head, config.max_position_embeddings)
    return EncoderDecoderSpec(reading, transformer("encoder"), decoder)


def _sinusoids(length: int, width: int) -> Floats:
    """All of a position's sines, then its cosines."""
    angles = np.arange(length)[:, None] / 10000.0 ** (np.arange(width) // 2 * 2 / width)
    return np.concatenate([np.sin(angles[:, 0::2]), np.cos(angles[:, 1::2])], axis=1).astype(np.float32)
