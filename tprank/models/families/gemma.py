"""Gemma 2 and 3: Llama's names, a norm on both sides of each branch, and windows on most layers."""

from dataclasses import replace

from tprank.layers.rotary import Rope
from tprank.models import options
from tprank.models.builder import SpecBuilder
from tprank.models.families import llama
from tprank.models.options import Config
from tprank.models.spec import BlockSpec, DecoderSpec, InputEmbeddingSpec, StackSpec, Wiring
from tprank.weights.checkpoint import Checkpoint


def gemma2(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    ropes = dict.fromkeys(config.layer_types, options.rope(config, config.head_dim))
    return _declare(config, checkpoint, ropes, options.softcap(config, "attn_logit_softcapping"), head_norms=False)


def gemma3_text(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    if config.attn_logit_softcapping is not None:  # transformers keeps the value, and never applies it
        options.refuse("attn_logit_softcapping", config.attn_logit_softcapping, "Gemma 3 doesn't cap its scores")
    options.windows(config)  # refuses the layer types that have no rope
    ropes = {kind: options.rope(config, config.head_dim, layer_type=kind) for kind in set(config.layer_types)}
    return _declare(config, checkpoint, ropes, None, head_norms=True)


def _declare(
    config: Config, checkpoint: Checkpoint, ropes: dict[str, Rope], softcap: float | None, *, head_norms: bool
) -> DecoderSpec:
    if getattr(config, "use_bidirectional_attention", False):
        options.refuse("use_bidirectional_attention", True, "its attention is causal")
    if config.query_pre_attn_scalar <= 0:
        options.refuse("query_pre_attn_scalar", config.query_pre_attn_scalar, "it must be positive")
    builder = SpecBuilder(checkpoint, config.hidden_size, config.rms_norm_eps, offset=1.0)

    def block(layer: int, window: int | None) -> BlockSpec:
        attention = llama.attention(config, replace(builder, bias=config.attention_bias), layer, head_norms=head_norms)
        rope, scale = ropes[config.layer_types[layer]], config.query_pre_attn_scalar**-0.5
        norms = [
            builder.norm(f"model.layers.{layer}.{name}_layernorm")
            for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        ]
        return BlockSpec(
            norms[0],
            replace(attention, scale=scale, window=window, rope=rope, softcap=softcap),
            norms[2],
            llama.dense(config, builder, layer, "hidden_activation"),
            result_norms=(norms[1], norms[3]),
        )

    blocks = [block(layer, window) for layer, window in enumerate(options.windows(config))]
    embedding, head = builder.embedding_and_head(config, "model.embed_tokens")
    return DecoderSpec(
        InputEmbeddingSpec(embedding, scale=config.hidden_size**0.5),
        StackSpec(blocks, builder.norm("model.norm"), Wiring.SANDWICH),
        head,
        *options.rope_context(config),
        softcap=options.softcap(config, "final_logit_softcapping"),
    )
