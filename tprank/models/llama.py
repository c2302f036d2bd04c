"""Llama, and the families that differ from it in biases, windows, head norms, fused matrices or experts."""

from collections.abc import Callable
from dataclasses import replace

from tprank.layers.attention import AttentionSpec
from tprank.layers.mlp import MixtureSpec, MlpSpec
from tprank.layers.positions import Rope
from tprank.models import options
from tprank.models.mixtures import mixture
from tprank.models.options import Config
from tprank.models.parts import Parts
from tprank.models.spec import BlockSpec, DecoderSpec, EntrySpec, StackSpec
from tprank.weights.checkpoint import Checkpoint


def llama(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    options.require_no_window(config)
    parts = _parts(config, checkpoint, config.mlp_bias)
    return _declare(config, replace(parts, bias=config.attention_bias), mlp=lambda layer: dense(config, parts, layer))


def mistral(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    return _declare(config, _parts(config, checkpoint))


def qwen2(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    return _declare(config, _parts(config, checkpoint, bias=True), output_bias=False)


def qwen3(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    return _declare(config, _parts(config, checkpoint, config.attention_bias), head_norms=True)


def phi3(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    parts, inner = _parts(config, checkpoint), config.intermediate_size

    def mlp(layer: int) -> MlpSpec:
        both = parts.linear(f"model.layers.{layer}.mlp.gate_up_proj", 2 * inner)
        down = parts.linear(f"model.layers.{layer}.mlp.down_proj", inputs=inner)
        return MlpSpec(both[inner:], down, options.activation(config, "hidden_act"), gate=both[:inner])

    rope = options.rope(config, head_dim(config), partial=True)
    return _declare(config, parts, mlp=mlp, rope=rope, by_layer=False, fused=True)


def mixtral(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    parts = _parts(config, checkpoint.renamed({"block_sparse_moe": "mlp"}))

    def mlp(layer: int) -> MixtureSpec:
        return mixture(config, parts, layer, config.num_local_experts, config.intermediate_size, normalise=True)

    return _declare(config, parts, mlp=mlp, by_layer=False)


def qwen3_moe(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    parts = _parts(config, checkpoint)

    def mlp(layer: int) -> MlpSpec | MixtureSpec:
        if layer in config.mlp_only_layers or not config.num_experts or (layer + 1) % config.decoder_sparse_step:
            return dense(config, parts, layer)
        return mixture(config, parts, layer, config.num_experts, config.moe_intermediate_size, config.norm_topk_prob)

    return _declare(config, replace(parts, bias=config.attention_bias), mlp=mlp, by_layer=False, head_norms=True)


def head_dim(config: Config) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def attention(
    config: Config,
    parts: Parts,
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
        query, key, value = parts.fused(f"{name}.qkv_proj", heads, kv_heads, dim)
    else:
        query = parts.linear(f"{name}.q_proj", heads * dim)
        key, value = parts.linear(f"{name}.k_proj", kv_heads * dim), parts.linear(f"{name}.v_proj", kv_heads * dim)
    output = parts.linear(f"{name}.o_proj", inputs=heads * dim, bias=output_bias)
    norms = (parts.norm(f"{name}.q_norm", dim), parts.norm(f"{name}.k_norm", dim)) if head_norms else None
    return AttentionSpec(query, key, value, output, dim, dim**-0.5, head_norms=norms)


def dense(config: Config, parts: Parts, layer: int, field: str = "hidden_act") -> MlpSpec:
    name, activation = f"model.layers.{layer}.mlp", options.activation(config, field)
    return parts.mlp(name, "up_proj", "down_proj", config.intermediate_size, activation, gate="gate_proj")


def _parts(config: Config, checkpoint: Checkpoint, bias: bool = False) -> Parts:
    return Parts(checkpoint, config.hidden_size, config.rms_norm_eps, bias=bias)


def _declare(
    config: Config,
    parts: Parts,
    *,
    mlp: Callable[[int], MlpSpec | MixtureSpec] | None = None,
    rope: Rope | None = None,
    by_layer: bool = True,
    **attention_options: bool,
) -> DecoderSpec:
    """`parts` has the attention's bias. The default `mlp` has none."""
    rope = rope or options.rope(config, head_dim(config))
    blocks = [
        BlockSpec(
            parts.norm(f"model.layers.{layer}.input_layernorm"),
            replace(attention(config, parts, layer, **attention_options), window=window, rope=rope),
            parts.norm(f"model.layers.{layer}.post_attention_layernorm"),
            mlp(layer) if mlp else dense(config, replace(parts, bias=False), layer),
        )
        for layer, window in enumerate(options.windows(config, by_layer=by_layer))
    ]
    embedding, head = parts.embedding_and_head(config, "model.embed_tokens")
    stack = StackSpec(blocks, parts.norm("model.norm"))
    return DecoderSpec(EntrySpec(embedding), stack, head, *options.rope_context(config))
