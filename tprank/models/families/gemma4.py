"""Gemma 4's language model: two kinds of heads, shared keys and values, per-layer embeddings, and a mixture."""

from dataclasses import replace

from tprank.kernels.dtypes import widen
from tprank.kernels.interface import Router
from tprank.layers.attention import AttentionSpec
from tprank.layers.mlp_and_moe import MlpAndMoESpec
from tprank.layers.moe import MoESpec
from tprank.layers.norm import NormSpec
from tprank.layers.per_layer_embedding import InputGateSpec, PerLayerEmbeddingSpec
from tprank.layers.rotary import Rope
from tprank.models import options
from tprank.models.builder import SpecBuilder, experts, top_k
from tprank.models.options import Config
from tprank.models.spec import BranchSpec, DecoderSpec, InputEmbeddingSpec, LayerSpec, TransformerSpec
from tprank.weights.checkpoint import Checkpoint

_BY_LAYER = {"head_dim", "num_key_value_heads"}


def gemma4_text(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    if config.use_bidirectional_attention == "all":
        options.refuse("use_bidirectional_attention", "all", "its attention is causal")
    if others := {field for own in config.per_layer_config.values() for field in own} - _BY_LAYER:
        options.refuse("per_layer_config", min(others), "only the heads may differ from layer to layer")
    modules = SpecBuilder(checkpoint, config.hidden_size, config.rms_norm_eps)
    layers = [_layer(config, modules, number, each) for number, each in enumerate(_attentions(config, modules))]
    tokens, lm_head = modules.embedding_and_head(config, "model.embed_tokens")
    return DecoderSpec(
        InputEmbeddingSpec(tokens, scale=modules.width**0.5),
        TransformerSpec(layers, modules.norm("model.norm"), layers[-1].inputs.stop),
        lm_head,
        *options.rope_context(config),
        softcap=options.softcap(config, "final_logit_softcapping"),
        per_layer=_per_layer_embedding(config, modules) if config.hidden_size_per_layer_input else None,
    )


def _attentions(config: Config, modules: SpecBuilder) -> list[AttentionSpec]:
    """The last few layers read the keys and values of the last earlier one of their kind."""
    kinds, modules = config.layer_types, replace(modules, bias=config.attention_bias)
    storing = len(kinds) - options.count(config, "num_kv_shared_layers", least=0)
    sources = {kind: number for number, kind in enumerate(kinds[: max(0, storing)])}
    if set(sources) != set(kinds):
        options.refuse("num_kv_shared_layers", config.num_kv_shared_layers, "a layer of each kind must come before")
    ropes: dict[tuple[str, int], Rope] = {}
    attentions: list[AttentionSpec] = []
    for number, (kind, window) in enumerate(zip(kinds, options.windows(config), strict=True)):
        name, own = f"model.layers.{number}.self_attn", config.layer_configs[number] if config.layer_configs else config
        dim, width = own.head_dim, config.num_attention_heads * own.head_dim
        query, output = modules.linear(f"{name}.q_proj", width), modules.linear(f"{name}.o_proj", inputs=width)
        query_norm = modules.norm(f"{name}.q_norm", dim)
        if number >= storing:
            modules.checkpoint.dismiss(rf"layers\.{number}\.self_attn\.[kv]_")
            source = attentions[sources[kind]]
            if dim != source.head_dim:
                options.refuse("head_dim", dim, f"layer {number} reads keys of {source.head_dim} dimensions")
            norms = query_norm, query_norm
            attentions.append(replace(source, query=query, output=output, qk_norms=norms, kv_layer=sources[kind]))
            continue
        key = modules.linear(f"{name}.k_proj", options.kv_heads(own) * dim)
        keys_are_values = config.attention_k_eq_v and window is None
        value = key if keys_are_values else modules.linear(f"{name}.v_proj", key.outputs)
        norms = query_norm, modules.norm(f"{name}.k_norm", dim)
        rope = ropes.setdefault((kind, dim), options.rope(own, dim, layer_type=kind))
        plain = AttentionSpec(query, key, value, output, dim, 1.0, window, norms, rope)
        attentions.append(replace(plain, value_norm=modules.unit_norm(dim), keys_are_values=keys_are_values))
    return attentions


def _layer(config: Config, modules: SpecBuilder, number: int, attention: AttentionSpec) -> LayerSpec:
    name, activation = f"model.layers.{number}", options.activation(config, "hidden_activation")

    def norm(part: str) -> NormSpec:
        return modules.norm(f"{name}.{part}")

    inner = config.intermediate_size * (2 if config.use_double_wide_mlp and attention.kv_layer is not None else 1)
    mlp = modules.mlp(f"{name}.mlp", "up_proj", "down_proj", inner, activation, "gate_proj")
    before, after = norm("pre_feedforward_layernorm"), norm("post_feedforward_layernorm")
    branches = [BranchSpec(norm("input_layernorm"), attention, norm("post_attention_layernorm"))]
    if config.enable_moe_block:
        gains = modules.checkpoint.tensor(f"{name}.router.scale", modules.width)
        both = MlpAndMoESpec(
            mlp=mlp,
            mlp_norms=(before, norm("post_feedforward_layernorm_1")),
            moe=_moe(config, modules, name),
            moe_norms=(norm("pre_feedforward_layernorm_2"), norm("post_feedforward_layernorm_2")),
            router_norm=NormSpec(gains, modules.epsilon, scale=modules.width**-0.5),
        )
        branches.append(BranchSpec(None, both, after))
    else:
        branches.append(BranchSpec(before, mlp, after))
    if width := config.hidden_size_per_layer_input or 0:
        gate = modules.linear(f"{name}.per_layer_input_gate", width)
        down = modules.linear(f"{name}.per_layer_projection", inputs=width)
        mixer = InputGateSpec(gate, down, activation, number * width)
        branches.append(BranchSpec(None, mixer, norm("post_per_layer_input_norm")))
    scale = modules.checkpoint.tensor(f"{name}.layer_scalar", 1)
    return LayerSpec(branches, scale=scale, inputs=range(number * width, (number + 1) * width))


def _moe(config: Config, modules: SpecBuilder, layer: str) -> MoESpec:
    count = config.num_experts
    visited = top_k(config, count, Router(), "top_k_experts")
    router = Router(expert_scales=widen(modules.checkpoint.tensor(f"{layer}.router.per_expert_scale", count).read()))
    gate = replace(modules.linear(f"{layer}.router.proj", count), precise=True)
    found = experts(modules, f"{layer}.experts", count, config.moe_intermediate_size)
    return MoESpec(gate, router, visited, found, options.activation(config, "hidden_activation"))


def _per_layer_embedding(config: Config, modules: SpecBuilder) -> PerLayerEmbeddingSpec:
    width, entries = config.hidden_size_per_layer_input, config.vocab_size_per_layer_input
    if entries < config.vocab_size:
        options.refuse("vocab_size_per_layer_input", entries, f"each of the {config.vocab_size} tokens needs an entry")
    total, half = config.num_hidden_layers * width, 0.5**0.5
    return PerLayerEmbeddingSpec(
        table=replace(modules, width=total).table("model.embed_tokens_per_layer", entries),
        table_scale=half * width**0.5,
        projection=modules.linear("model.per_layer_model_projection", total),
        projection_scale=modules.width**-0.5,
        norm=replace(modules.norm("model.per_layer_projection_norm", width), scale=half),
    )
