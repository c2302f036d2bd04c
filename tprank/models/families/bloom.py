"""BLOOM: GPT-NeoX's layout, with ALiBi for positions and a norm on the embeddings."""

from dataclasses import replace

import numpy as np

from tprank.batch import Floats
from tprank.kernels.interface import Activation
from tprank.layers.attention import AttentionSpec
from tprank.layers.rotary import PositionBias
from tprank.models import options
from tprank.models.builder import SpecBuilder
from tprank.models.families.gpt_neox import neox_mlp
from tprank.models.options import Config
from tprank.models.spec import UNBOUNDED, DecoderSpec, InputEmbeddingSpec, LayerSpec, TransformerSpec
from tprank.weights.checkpoint import Checkpoint

BLOOM_CONTEXT = 2048
"""The length that BLOOM was trained on. Its config doesn't say."""


def bloom(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    options.require_no_window(config)
    if config.slow_but_exact and config.pretraining_tp > 1:
        options.refuse("slow_but_exact", True, "transformers then drops two biases of each layer; set it to false")
    heads, dim = config.n_head, options.head_dim(config.hidden_size, config.n_head, "n_head")
    builder = SpecBuilder(checkpoint, config.hidden_size, config.layer_norm_epsilon, centered=True, bias=True)
    # Counting from the query gives the same softmax as counting from the start, and small numbers where it matters.
    alibi = PositionBias(lambda n: np.outer(alibi_slopes(heads), np.arange(1 - n, n, dtype=np.float32)), relative=True)

    def layer_spec(name: str) -> LayerSpec:
        qkv = builder.fused(f"{name}.self_attention.query_key_value", heads, heads, dim, groups=heads)
        attention = AttentionSpec(*qkv, builder.linear(f"{name}.self_attention.dense"), dim, dim**-0.5, bias=alibi)
        mlp = neox_mlp(builder, name, 4 * config.hidden_size, Activation.GELU_TANH)
        plain = builder.layer(name, ("input_layernorm", attention), ("post_attention_layernorm", mlp))
        normed = config.apply_residual_connection_post_layernorm
        return LayerSpec([replace(branch, normed_residual=normed) for branch in plain.branches])

    layers = [layer_spec(f"transformer.h.{layer}") for layer in range(config.n_layer)]
    tokens, head = builder.embedding_and_head(config, "transformer.word_embeddings")
    embedding = InputEmbeddingSpec(tokens, norm=builder.norm("transformer.word_embeddings_layernorm"))
    transformer = TransformerSpec(layers, builder.norm("transformer.ln_f"))
    return DecoderSpec(embedding, transformer, head, BLOOM_CONTEXT, stretches_to=UNBOUNDED)


def alibi_slopes(heads: int) -> Floats:
    """ALiBi's slopes: a geometric series for the largest power of two, then every other term of the next one's."""
    power = 1 << heads.bit_length() - 1
    steps = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return np.array(np.exp2(-8 * steps / power), np.float32)
