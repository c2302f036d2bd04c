"""Llama, and the families that differ from it in biases, windows, head norms, fused matrices or experts."""

from collections.abc import Callable
from dataclasses import replace

from tprank.layers.attention import AttentionSpec
from tprank.layers.mlp import MlpSpec, MoESpec
from tprank.layers.rotary import Rope
from tprank.models import options
from tprank.models.builder import SpecBuilder, mixture
from tprank.models.options import Config
from tprank.models.spec import BlockSpec, DecoderSpec, InputEmbeddingSpec, StackSpec
from tprank.weights.checkpoint import Checkpoint


def llama(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    options.require_no_window(config)
    builder = _builder(config, checkpoint, config.mlp_bias)
    return _declare(
        config, replace(builder, bias=config.attention_bias), mlp=lambda layer: dense(config, builder, layer)
    )


def mistral(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    return _declare(config, _builder(config, checkpoint))


def qwen2(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    return _declare(config, _builder(config, checkpoint, bias=True), output_bias=False)


def qwen3(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    return _declare(config, _builder(config, checkpoint, config.attention_bias), head_norms=True)


def phi3(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder, inner = _builder(config, checkpoint), config.intermediate_size

    def mlp(layer: int) -> MlpSpec:
        both = builder.linear(f"model.layers.{layer}.mlp.gate_up_proj", 2 * inner)
        down = builder.linear(f"model.layers.{layer}.mlp.down_proj", inputs=inner)
        return MlpSpec(both[inner:], down, options.activation(config, "hidden_act"), gate=both[:inner])

    rope = options.rope(config, head_dim(config), partial=True)
    return _declare(config, builder, mlp=mlp, rope=rope, by_layer=False, fused=True)


def mixtral(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder = _builder(config, checkpoint.renamed({"block_sparse_moe": "mlp"}))

    def mlp(layer: int) -> MoESpec:
        return mixture(config, builder, layer, config.num_local_experts, config.intermediate_size, normalise=True)

    return _declare(config, builder, mlp=mlp, by_layer=False)


def qwen3_moe(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder = _builder(config, checkpoint)

    def mlp(layer: int) -> MlpSpec | MoESpec:
        if layer in config.mlp_only_layers or not config.num_experts or (layer + 1) % config.decoder_sparse_step:
            return dense(config, builder, layer)
        return mixture(config, builder, layer, config.num_experts, config.moe_intermediate_size, config.norm_topk_prob)

    return _declare(config, replace(builder, bias=config.attention_bias), mlp=mlp, by_layer=False, head_norms=True)


def head_dim(config: Config) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def attention(
    config: Config,
    builder: SpecBuilder,
    layer: int,
    *,
    output_bias: bool | None = None,
    head_norms: bool = False,
    fused: bool = False,
) -> AttentionSpec:
    """Without a word of positions."""
    name, dim = f"model.layers.{layer}.self_attn", head_dim(config)
    heads, kv_heads = config.num_attention_heads, options.kv_heads(config)
    if fused:
        query, key, value = builder.fused(f"{name}.qkv_proj", heads, kv_heads, dim)
    else:
        query = builder.linear(f"{name}.q_proj", heads * dim)
        key, value = builder.linear(f"{name}.k_proj", kv_heads * dim), builder.linear(f"{name}.v_proj", kv_heads * dim)
    output = builder.linear(f"{name}.o_proj", inputs=heads * dim, bias=output_bias)
    norms = (builder.norm(f"{name}.q_norm", dim), builder.norm(f"{name}.k_norm", dim)) if head_norms else None
    return AttentionSpec(query, key, value, output, dim, dim**-0.5, head_norms=norms)


def dense(config: Config, builder: SpecBuilder, layer: int, field: str = "hidden_act") -> MlpSpec:
    name, activation = f"model.layers.{layer}.mlp", options.activation(config, field)
    return builder.mlp(name, "up_proj", "down_proj", config.intermediate_size, activation, gate="gate_proj")


def _builder(config: Config, checkpoint: Checkpoint, bias: bool = False) -> SpecBuilder:
    return SpecBuilder(checkpoint, config.hidden_size, config.rms_norm_eps, bias=bias)


def _declare(
    config: Config,
    builder: SpecBuilder,
    *,
    mlp: Callable[[int], MlpSpec | MoESpec] | None = None,
    rope: Rope | None = None,
    by_layer: bool = True,
    **attention_options: bool,
) -> DecoderSpec:
    """`builder` has the attention's bias. The default `mlp` has none."""
    rope = rope or options.rope(config, head_dim(config))
    blocks = [
        BlockSpec(
            builder.norm(f"model.layers.{layer}.input_layernorm"),
            replace(attention(config, builder, layer, **attention_options), window=window, rope=rope),
            builder.norm(f"model.layers.{layer}.post_attention_layernorm"),
            mlp(layer) if mlp else dense(config, replace(builder, bias=False), layer),
        )
        for layer, window in enumerate(options.windows(config, by_layer=by_layer))
    ]
    embedding, head = builder.embedding_and_head(config, "model.embed_tokens")
    stack = StackSpec(blocks, builder.norm("model.norm"))
    return DecoderSpec(InputEmbeddingSpec(embedding), stack, head, *options.rope_context(config))
