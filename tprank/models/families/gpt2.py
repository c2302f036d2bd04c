"""GPT-2 and GPTBigCode (StarCoder): learned positions, layer norm, and queries, keys and values in one matrix."""

from tprank.layers.attention import AttentionSpec
from tprank.models import options
from tprank.models.builder import SpecBuilder
from tprank.models.options import Config
from tprank.models.spec import DecoderSpec, InputEmbeddingSpec, LayerSpec, TransformerSpec
from tprank.weights.checkpoint import Checkpoint


def gpt2(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    by_layer = config.scale_attn_by_inverse_layer_idx
    return _declare(config, checkpoint, config.n_head, groups=1, transposed=True, scale_by_layer=by_layer)


def gpt_bigcode(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    kv_heads = 1 if config.multi_query else config.n_head
    return _declare(config, checkpoint, kv_heads, groups=kv_heads)


def _declare(
    config: Config,
    checkpoint: Checkpoint,
    kv_heads: int,
    *,
    groups: int,
    transposed: bool = False,
    scale_by_layer: bool = False,
) -> DecoderSpec:
    options.require_no_window(config)
    width, dim = config.n_embd, options.head_dim(config.n_embd, config.n_head, "n_head")
    inner, activation = config.n_inner or 4 * width, options.activation(config, "activation_function")
    builder = SpecBuilder(checkpoint, width, config.layer_norm_epsilon, centered=True, bias=True, transposed=transposed)

    def layer_spec(layer: int) -> LayerSpec:
        name = f"transformer.h.{layer}"
        qkv = builder.fused(f"{name}.attn.c_attn", config.n_head, kv_heads, dim, groups)
        scale = (dim**-0.5 if config.scale_attn_weights else 1.0) / (layer + 1 if scale_by_layer else 1)
        attention = AttentionSpec(*qkv, builder.linear(f"{name}.attn.c_proj"), dim, scale)
        mlp = builder.mlp(f"{name}.mlp", "c_fc", "c_proj", inner, activation)
        return builder.layer(name, ("ln_1", attention), ("ln_2", mlp))

    tokens, head = builder.embedding_and_head(config, "transformer.wte")
    embedding = InputEmbeddingSpec(tokens, builder.table("transformer.wpe", config.n_positions))
    layers = [layer_spec(layer) for layer in range(config.n_layer)]
    return DecoderSpec(embedding, TransformerSpec(layers, builder.norm("transformer.ln_f")), head, config.n_positions)
