"""GPT-NeoX (Pythia), BLOOM and Falcon: layer norm, and one matrix in which each KV head lies with its queries."""

from collections.abc import Callable

import numpy as np
import torch

from tprank.batch import Floats
from tprank.kernels.interface import Activation
from tprank.layers.attention import AttentionSpec
from tprank.layers.mlp import MlpSpec
from tprank.layers.rotary import PositionBias
from tprank.models import options
from tprank.models.builder import SpecBuilder
from tprank.models.options import Config
from tprank.models.spec import UNBOUNDED, BlockSpec, DecoderSpec, InputEmbeddingSpec, StackSpec, Wiring
from tprank.weights.checkpoint import Checkpoint

BLOOM_CONTEXT = 2048
"""What it was trained on. Its config doesn't say."""


def gpt_neox(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    options.require_no_window(config)
    heads, dim = config.num_attention_heads, options.head_dim(config.hidden_size, config.num_attention_heads)
    renamed = checkpoint.renamed({"^embed_out": "lm_head"})
    builder = SpecBuilder(renamed, config.hidden_size, config.layer_norm_eps, centered=True, bias=True)
    own = SpecBuilder(renamed, config.hidden_size, config.layer_norm_eps, bias=config.attention_bias)
    rope, activation = options.rope(config, dim, partial=True), options.activation(config, "hidden_act")

    def block(name: str) -> BlockSpec:
        qkv = own.fused(f"{name}.attention.query_key_value", heads, heads, dim, groups=heads)
        attention = AttentionSpec(*qkv, own.linear(f"{name}.attention.dense"), dim, dim**-0.5, rope=rope)
        first, second = builder.norm(f"{name}.input_layernorm"), builder.norm(f"{name}.post_attention_layernorm")
        return BlockSpec(first, attention, second, _mlp(builder, name, config.intermediate_size, activation))

    blocks = [block(f"gpt_neox.layers.{layer}") for layer in range(config.num_hidden_layers)]
    wiring = Wiring.PARALLEL if config.use_parallel_residual else Wiring.PRE_NORM
    embedding, head = builder.embedding_and_head(config, "gpt_neox.embed_in")
    stack = StackSpec(blocks, builder.norm("gpt_neox.final_layer_norm"), wiring)
    return DecoderSpec(InputEmbeddingSpec(embedding), stack, head, *options.rope_context(config))


def bloom(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    options.require_no_window(config)
    if config.slow_but_exact and config.pretraining_tp > 1:
        options.refuse("slow_but_exact", True, "transformers then drops two biases of each block; set it to false")
    heads, dim = config.n_head, options.head_dim(config.hidden_size, config.n_head, "n_head")
    builder = SpecBuilder(checkpoint, config.hidden_size, config.layer_norm_epsilon, centered=True, bias=True)
    # Counting from the query gives the same softmax as counting from the start, and small numbers where it matters.
    alibi = PositionBias(lambda n: np.outer(_slopes(heads), np.arange(1 - n, n, dtype=np.float32)), relative=True)

    def block(name: str) -> BlockSpec:
        qkv = builder.fused(f"{name}.self_attention.query_key_value", heads, heads, dim, groups=heads)
        attention = AttentionSpec(*qkv, builder.linear(f"{name}.self_attention.dense"), dim, dim**-0.5, bias=alibi)
        first, second = builder.norm(f"{name}.input_layernorm"), builder.norm(f"{name}.post_attention_layernorm")
        return BlockSpec(first, attention, second, _mlp(builder, name, 4 * config.hidden_size, Activation.GELU_TANH))

    blocks = [block(f"transformer.h.{layer}") for layer in range(config.n_layer)]
    wiring = Wiring.POST_NORM if config.apply_residual_connection_post_layernorm else Wiring.PRE_NORM
    embedding, head = builder.embedding_and_head(config, "transformer.word_embeddings")
    entry = InputEmbeddingSpec(embedding, norm=builder.norm("transformer.word_embeddings_layernorm"))
    stack = StackSpec(blocks, builder.norm("transformer.ln_f"), wiring)
    return DecoderSpec(entry, stack, head, BLOOM_CONTEXT, stretches_to=UNBOUNDED)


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

    def block(name: str) -> BlockSpec:
        qkv = builder.fused(f"{name}.self_attention.query_key_value", heads, kv_heads, dim, groups=kv_heads)
        output = builder.linear(f"{name}.self_attention.dense")
        attention = AttentionSpec(*qkv, output, dim, dim**-0.5, rope=rope, bias=alibi)
        first, second = (builder.norm(f"{name}.{norm}") for norm in norms)
        return BlockSpec(first, attention, second, _mlp(builder, name, config.ffn_hidden_size, activation))

    blocks = [block(f"transformer.h.{layer}") for layer in range(config.num_hidden_layers)]
    wiring = Wiring.PARALLEL if config.parallel_attn else Wiring.PRE_NORM
    embedding, head = builder.embedding_and_head(config, "transformer.word_embeddings")
    stack = StackSpec(blocks, builder.norm("transformer.ln_f"), wiring)
    context = options.rope_context(config) if rope else (config.max_position_embeddings, UNBOUNDED)
    return DecoderSpec(InputEmbeddingSpec(embedding), stack, head, *context)


def _falcon_norms(config: Config) -> tuple[str, str]:
    new = config.new_decoder_architecture
    if not config.parallel_attn:
        if new:
            options.refuse("parallel_attn", False, "the new_decoder_architecture is parallel")
        return "input_layernorm", "post_attention_layernorm"
    count = config.num_ln_in_parallel_attn or (2 if new else 1)
    if count not in ((1, 2) if new else (1,)):
        options.refuse("num_ln_in_parallel_attn", count, "a block has one, or in the new_decoder_architecture two")
    return ("ln_attn", "ln_mlp") if count == 2 else ("input_layernorm", "input_layernorm")


def _mlp(builder: SpecBuilder, block: str, inner: int, activation: Activation) -> MlpSpec:
    return builder.mlp(f"{block}.mlp", "dense_h_to_4h", "dense_4h_to_h", inner, activation)


def _slopes(heads: int) -> Floats:
    """ALiBi's: a geometric series for the largest power of two, then every other term of the next one's."""
    power = 1 << heads.bit_length() - 1
    steps = np.concatenate([np.arange(1, power + 1), np.arange(heads - power) + 0.5])
    return np.array(np.exp2(-8 * steps / power), np.float32)


def _coarse_alibi(heads: int, dim: int) -> Callable[[int], Floats]:
    """Falcon multiplies slopes and positions in bfloat16, whatever the model's type, and scales the result too."""

    def table(length: int) -> Floats:
        products = torch.from_numpy(_slopes(heads)).bfloat16()[:, None] * torch.arange(length)
        return np.asarray(products.float().numpy() * np.float32(dim**-0.5))

    return table
