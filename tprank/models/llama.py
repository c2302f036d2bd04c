"""Llama, and the families that differ from it in biases, windows or head norms: Mistral, Qwen2 and Qwen3."""

from tprank.layers.attention import AttentionSpec
from tprank.layers.mlp import MlpSpec
from tprank.layers.norm import NormSpec
from tprank.models import options
from tprank.models.options import Config
from tprank.models.spec import BlockSpec, DecoderSpec, EntrySpec, StackSpec
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.matrix import Matrix


def llama(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    options.require_no_window(config)
    bias = config.attention_bias
    return _declare(config, checkpoint, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)


def mistral(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    return _declare(config, checkpoint)


def qwen2(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    return _declare(config, checkpoint, qkv_bias=True)


def qwen3(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    bias = config.attention_bias
    return _declare(config, checkpoint, qkv_bias=bias, output_bias=bias, head_norms=True)


def _declare(
    config: Config,
    checkpoint: Checkpoint,
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    head_norms: bool = False,
) -> DecoderSpec:
    width, inner = config.hidden_size, config.intermediate_size
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    dim = getattr(config, "head_dim", None) or width // heads
    if kv_heads < 1 or heads % kv_heads:
        options.refuse("num_key_value_heads", kv_heads, f"it must divide the {heads} attention heads")
    rope, activation = options.rope(config, dim), options.activation(config, "hidden_act")

    def norm(name: str, size: int = width) -> NormSpec:
        return NormSpec(checkpoint.tensor(f"{name}.weight", size), config.rms_norm_eps)

    def block(name: str, window: int | None) -> BlockSpec:
        own = f"{name}.self_attn"
        first, second = norm(f"{name}.input_layernorm"), norm(f"{name}.post_attention_layernorm")
        attention = AttentionSpec(
            query=Matrix.find(checkpoint, f"{own}.q_proj", heads * dim, width, qkv_bias).after(first.weight),
            key=Matrix.find(checkpoint, f"{own}.k_proj", kv_heads * dim, width, qkv_bias).after(first.weight),
            value=Matrix.find(checkpoint, f"{own}.v_proj", kv_heads * dim, width, qkv_bias).after(first.weight),
            output=Matrix.find(checkpoint, f"{own}.o_proj", width, heads * dim, output_bias),
            head_dim=dim,
            scale=dim**-0.5,
            window=window,
            rope=rope,
            head_norms=(norm(f"{own}.q_norm", dim), norm(f"{own}.k_norm", dim)) if head_norms else None,
        )
        mlp = MlpSpec(
            gate=Matrix.find(checkpoint, f"{name}.mlp.gate_proj", inner, width, mlp_bias).after(second.weight),
            up=Matrix.find(checkpoint, f"{name}.mlp.up_proj", inner, width, mlp_bias).after(second.weight),
            down=Matrix.find(checkpoint, f"{name}.mlp.down_proj", width, inner, mlp_bias),
            activation=activation,
        )
        return BlockSpec(first, attention, second, mlp)

    embedding, head = options.embedding_and_head(config, checkpoint, "model.embed_tokens")
    blocks = [block(f"model.layers.{layer}", window) for layer, window in enumerate(options.windows(config))]
    return DecoderSpec(EntrySpec(embedding), StackSpec(blocks, norm("model.norm")), head, rope.max_context)
