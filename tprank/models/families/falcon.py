"""Falcon: GPT-NeoX's layout with grouped heads, and either rope or ALiBi."""

from collections.abc import Callable

import numpy as np

from tprank.batch import Floats
from tprank.kernels.dtypes import convert, widen
from tprank.kernels.interface import Stored
from tprank.layers.attention import AttentionSpec
from tprank.layers.rotary import PositionBias
from tprank.models import options
from tprank.models.builder import SpecBuilder
from tprank.models.families.bloom import alibi_slopes
from tprank.models.families.gpt_neox import neox_mlp
from tprank.models.options import Config
from tprank.models.spec import UNBOUNDED, DecoderSpec, InputEmbeddingSpec, LayerSpec, TransformerSpec
from tprank.weights.checkpoint import Checkpoint


def falcon(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    options.require_no_window(config)
    heads, dim = config.num_attention_heads, options.head_dim(config.hidden_size, config.num_attention_heads)
    if config.new_decoder_architecture:
        kv_heads = options.kv_heads(config, "num_kv_heads")
    else:
        kv_heads = 1 if config.multi_query else heads
    builder = SpecBuilder(checkpoint, config.hidden_size, config.layer_norm_epsilon, centered=True, bias=config.bias)
    rope = None if config.alibi else options.rope(config, dim)
    alibi = PositionBias(_coarse_alibi(heads, dim), relative=False) if config.alibi else None
    norms, activation = _falcon_norms(config), options.activation(config, "activation")

    def layer_spec(name: str) -> LayerSpec:
        qkv = builder.fused(f"{name}.self_attention.query_key_value", heads, kv_heads, dim, groups=kv_heads)
        output = builder.linear(f"{name}.self_attention.dense")
        attention = AttentionSpec(*qkv, output, dim, dim**-0.5, rope=rope, bias=alibi)
        mlp = neox_mlp(builder, name, config.ffn_hidden_size, activation)
        return builder.layer(name, (norms[0], attention), (norms[1], mlp), parallel=config.parallel_attn)

    layers = [layer_spec(f"transformer.h.{layer}") for layer in range(config.num_hidden_layers)]
    tokens, head = builder.embedding_and_head(config, "transformer.word_embeddings")
    transformer = TransformerSpec(layers, builder.norm("transformer.ln_f"))
    context = options.rope_context(config) if rope else (config.max_position_embeddings, UNBOUNDED)
    return DecoderSpec(InputEmbeddingSpec(tokens), transformer, head, *context)


def _falcon_norms(config: Config) -> tuple[str, str]:
    new = config.new_decoder_architecture
    if not config.parallel_attn:
        if new:
            options.refuse("parallel_attn", False, "the new_decoder_architecture is parallel")
        return "input_layernorm", "post_attention_layernorm"
    count = config.num_ln_in_parallel_attn or (2 if new else 1)
    if count not in ((1, 2) if new else (1,)):
        options.refuse("num_ln_in_parallel_attn", count, "a layer has one, or in the new_decoder_architecture two")
    return ("ln_attn", "ln_mlp") if count == 2 else ("input_layernorm", "input_layernorm")


def _coarse_alibi(heads: int, dim: int) -> Callable[[int], Floats]:
    """Falcon multiplies slopes and positions in bfloat16, whatever the model's type, and scales the result too."""

    def rounded(values: Stored) -> Floats:
        return widen(convert(values, "bfloat16"))

    def table(length: int) -> Floats:
        products = rounded(alibi_slopes(heads))[:, None] * rounded(np.arange(length))
        return rounded(products) * np.float32(dim**-0.5)

    return table
