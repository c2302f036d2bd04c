"""Gemma 2 and 3: Llama's names, a norm on both sides of each branch, and windows on most layers."""

from dataclasses import replace

from tprank.layers.rotary import Rope
from tprank.models import options
from tprank.models.families.llama import LlamaBuilder
from tprank.models.options import Config
from tprank.models.spec import BranchSpec, DecoderSpec, LayerSpec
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
    builder = LlamaBuilder(config, checkpoint, norm_offset=1.0)
    norm, layers = builder.modules.norm, []
    any_rope = ropes[config.layer_types[0]]
    attentions = builder.attentions(bias=config.attention_bias, head_norms=head_norms, rope=any_rope)
    for name, kind, attention in zip(builder.names, config.layer_types, attentions, strict=True):
        attention = replace(attention, scale=config.query_pre_attn_scalar**-0.5, rope=ropes[kind], softcap=softcap)
        mlp = builder.mlp(name, activation_field="hidden_activation")
        branches = [
            BranchSpec(norm(f"{name}.input_layernorm"), attention, norm(f"{name}.post_attention_layernorm")),
            BranchSpec(norm(f"{name}.pre_feedforward_layernorm"), mlp, norm(f"{name}.post_feedforward_layernorm")),
        ]
        layers.append(LayerSpec(branches))
    spec = builder.decoder(layers, embedding_scale=config.hidden_size**0.5)
    return replace(spec, softcap=options.softcap(config, "final_logit_softcapping"))
