"""ModernBERT: pre-norm layers with rope and a gated MLP, most of which see only the tokens near by."""

from dataclasses import replace

import numpy as np

from tprank.batch import Floats
from tprank.layers.attention import AttentionSpec
from tprank.layers.mlp import MlpSpec
from tprank.layers.norm import NormSpec
from tprank.layers.rotary import PositionBias
from tprank.models import options
from tprank.models.builder import SpecBuilder, interleaved
from tprank.models.options import Config
from tprank.models.spec import BranchSpec, EncoderSpec, InputEmbeddingSpec, LayerSpec, TransformerSpec
from tprank.weights.checkpoint import Checkpoint

_HIDDEN = -1e30  # not infinite: all the scores of a stretch may be hidden


def modernbert(config: Config, checkpoint: Checkpoint) -> EncoderSpec:
    options.require(config, "is_causal", False)
    heads, inner, radii = config.num_attention_heads, config.intermediate_size, options.windows(config)
    dim, activation = options.head_dim(config.hidden_size, heads), options.activation(config, "hidden_activation")
    builder = SpecBuilder(checkpoint, config.hidden_size, config.norm_eps, config.norm_bias, bias=config.attention_bias)
    ropes = {kind: options.rope(config, dim, layer_type=kind) for kind in set(config.layer_types)}
    if dynamic := {config.rope_parameters[kind]["rope_type"] for kind in ropes} & {"dynamic", "longrope"}:
        options.refuse("rope_type", min(dynamic), "its encoders' frequencies don't change with a text's length")
    band = _band(heads, config.sliding_window)

    def norm(name: str) -> NormSpec:
        return replace(builder.norm(name), centered=True)

    def layer(index: int) -> LayerSpec:
        name, rope = f"model.layers.{index}", ropes[config.layer_types[index]]
        qkv, output = builder.fused(f"{name}.attn.Wqkv", heads, heads, dim), builder.linear(f"{name}.attn.Wo")
        attention = AttentionSpec(*qkv, output, dim, dim**-0.5, rope=rope)
        if radius := radii[index]:
            attention = replace(attention, window=2 * radius + 1, bias=band)
        gate, up = interleaved(builder.linear(f"{name}.mlp.Wi", 2 * inner, bias=config.mlp_bias), 1, inner, inner)
        mlp = MlpSpec(up, builder.linear(f"{name}.mlp.Wo", inputs=inner, bias=config.mlp_bias), activation, gate)
        first_norm = norm(f"{name}.attn_norm") if index else None
        return LayerSpec([BranchSpec(first_norm, attention), BranchSpec(norm(f"{name}.mlp_norm"), mlp)])

    tokens = builder.table("model.embeddings.tok_embeddings", config.vocab_size)
    transformer = TransformerSpec([*map(layer, range(config.num_hidden_layers))], norm("model.final_norm"))
    embedding = InputEmbeddingSpec(tokens, norm=norm("model.embeddings.norm"))
    return EncoderSpec(embedding, None, transformer, config.max_position_embeddings)


def _band(heads: int, radius: int) -> PositionBias:
    """A window is counted back from the last token that it sees, so near a text's end it would begin too early."""

    def table(length: int) -> Floats:
        return np.tile(np.where(np.arange(1 - length, length) < -radius, _HIDDEN, 0).astype(np.float32), (heads, 1))

    return PositionBias(table, relative=True)
