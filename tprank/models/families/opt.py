"""OPT: learned positions, norms before or after each branch, and embeddings that may be narrower than the model."""

from dataclasses import replace

from tprank.layers.attention import AttentionSpec
from tprank.models import options
from tprank.models.builder import SpecBuilder
from tprank.models.options import Config
from tprank.models.spec import DecoderSpec, InputEmbeddingSpec, LayerSpec, TransformerSpec
from tprank.weights.checkpoint import Checkpoint


def opt(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    options.require_no_window(config)
    if not config.layer_norm_elementwise_affine:
        options.refuse("layer_norm_elementwise_affine", False, "its norms have weights")
    base, width, narrow = "model.decoder", config.hidden_size, config.word_embed_proj_dim
    builder = SpecBuilder(checkpoint, width, 1e-5, centered=True, bias=config.enable_bias)
    activation = options.activation(config, "activation_function")

    def layer_spec(name: str) -> LayerSpec:
        heads = attention(builder, f"{name}.self_attn", config.num_attention_heads)
        mlp = builder.mlp(name, "fc1", "fc2", config.ffn_dim, activation)
        return builder.layer(name, ("self_attn_layer_norm", heads), ("final_layer_norm", mlp))

    layers = [layer_spec(f"{base}.layers.{layer}") for layer in range(config.num_hidden_layers)]
    if config.do_layer_norm_before:
        norm = None if config._remove_final_layer_norm else builder.norm(f"{base}.final_layer_norm")
        transformer = TransformerSpec(layers, norm)
    else:
        transformer = TransformerSpec.post_norm(None, layers)
    tokens, head = replace(builder, width=narrow).embedding_and_head(config, f"{base}.embed_tokens")
    inward = outward = None
    if narrow != width:
        inward = builder.linear(f"{base}.project_in", inputs=narrow, bias=False)
        outward = builder.linear(f"{base}.project_out", outputs=narrow, bias=False)
    positions = builder.table(f"{base}.embed_positions", config.max_position_embeddings + 2)[2:]
    embedding = InputEmbeddingSpec(tokens, positions, project_in=inward)
    return DecoderSpec(embedding, transformer, head, config.max_position_embeddings, project_out=outward)


def attention(builder: SpecBuilder, name: str, heads: int) -> AttentionSpec:
    """BART and the vision towers have the same."""
    query, key, value, output = (builder.linear(f"{name}.{part}_proj") for part in ("q", "k", "v", "out"))
    dim = options.head_dim(builder.width, heads)
    return AttentionSpec(query, key, value, output, dim, dim**-0.5)
