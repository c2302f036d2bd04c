"""BERT and its kin: learned positions, post-norm layers and a bias on every layer. They differ mostly in names."""

from dataclasses import replace
from typing import Any, NamedTuple

from tprank.layers.attention import AttentionSpec
from tprank.layers.rotary import PositionBias
from tprank.models import options
from tprank.models.builder import SpecBuilder
from tprank.models.options import Config
from tprank.models.resolved import table
from tprank.models.spec import EncoderSpec, InputEmbeddingSpec, LayerSpec, TransformerSpec
from tprank.weights.checkpoint import Checkpoint

_MPNET_REACH = 128  # longer distances are all in one bucket


class Names(NamedTuple):
    """The names of a layer's tensors, and of the config's fields. The defaults are BERT's."""

    layers: str = "encoder.layer"
    projections: tuple[str, ...] = ("self.query", "self.key", "self.value", "output.dense")  # inside "attention"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"
    inner_field: str = "intermediate_size"
    activation_field: str = "hidden_act"


def bert(config: Config, checkpoint: Checkpoint, base: str = "bert") -> EncoderSpec:
    if (kind := getattr(config, "position_embedding_type", None)) not in (None, "absolute"):
        options.refuse("position_embedding_type", kind, "it supports absolute positions")
    name = f"{base}.embeddings.token_type_embeddings"
    types = SpecBuilder(checkpoint, config.hidden_size, config.layer_norm_eps).table(name, config.type_vocab_size)
    return replace(_declare(config, checkpoint, base, Names(), config.layer_norm_eps), types=types)


def roberta(config: Config, checkpoint: Checkpoint) -> EncoderSpec:
    return _counting_from(config.pad_token_id, bert(config, checkpoint, "roberta"))


def distilbert(config: Config, checkpoint: Checkpoint) -> EncoderSpec:
    names = Names(
        *("transformer.layer", ("q_lin", "k_lin", "v_lin", "out_lin"), "sa_layer_norm"),
        *("ffn.lin1", "ffn.lin2", "output_layer_norm", "hidden_dim", "activation"),
    )
    return _declare(config, checkpoint, "distilbert", names, 1e-12)


def mpnet(config: Config, checkpoint: Checkpoint) -> EncoderSpec:
    """MPNet. As in transformers, the padding id is 1 and 32 buckets are used, whatever the config says."""
    buckets = config.relative_attention_num_buckets
    if buckets < 32:
        options.refuse("relative_attention_num_buckets", buckets, "MPNet uses 32")
    builder, name = SpecBuilder(checkpoint, config.hidden_size, 0), "mpnet.encoder.relative_attention_bias"
    bias = builder.bucketed_bias(name, buckets, config.num_attention_heads, table(config, "buckets", _mpnet_buckets))
    names = Names(projections=("attn.q", "attn.k", "attn.v", "attn.o"), attention_norm="attention.LayerNorm")
    return _counting_from(1, _declare(config, checkpoint, "mpnet", names, config.layer_norm_eps, bias))


def _mpnet_buckets() -> Any:
    import torch
    from transformers.models.mpnet.modeling_mpnet import MPNetEncoder

    return MPNetEncoder.relative_position_bucket(torch.arange(-_MPNET_REACH, _MPNET_REACH + 1)).numpy()


def _counting_from(padding_id: int | None, spec: EncoderSpec) -> EncoderSpec:
    if padding_id is None or not 0 <= padding_id < spec.max_context - 1:
        options.refuse("pad_token_id", padding_id, f"positions count on from it, and end at {spec.max_context}")
    return replace(spec, padding_id=padding_id, max_context=spec.max_context - padding_id - 1)


def _declare(
    config: Config, checkpoint: Checkpoint, base: str, names: Names, epsilon: float, bias: PositionBias | None = None
) -> EncoderSpec:
    if getattr(config, "is_causal", False):
        options.refuse("is_causal", True, "it serves this family as an encoder")
    width, inner = config.hidden_size, getattr(config, names.inner_field)
    dim = options.head_dim(width, config.num_attention_heads)
    activation = options.activation(config, names.activation_field)
    builder = SpecBuilder(checkpoint, width, epsilon, centered=True, bias=True)

    def layer_spec(name: str) -> LayerSpec:
        query, key, value, output = (builder.linear(f"{name}.attention.{part}") for part in names.projections)
        attention = AttentionSpec(query, key, value, output, dim, dim**-0.5, bias=bias)
        mlp = builder.mlp(name, names.up, names.down, inner, activation)
        return builder.layer(name, (names.attention_norm, attention), (names.mlp_norm, mlp))

    length = config.max_position_embeddings
    tokens = builder.table(f"{base}.embeddings.word_embeddings", config.vocab_size)
    positions = builder.table(f"{base}.embeddings.position_embeddings", length)
    layers = [layer_spec(f"{base}.{names.layers}.{layer}") for layer in range(config.num_hidden_layers)]
    transformer = TransformerSpec.post_norm(builder.norm(f"{base}.embeddings.LayerNorm"), layers)
    return EncoderSpec(InputEmbeddingSpec(tokens, positions), None, transformer, length)
