"""Llama, and the pieces of it that many other families share."""

from collections.abc import Iterable
from dataclasses import replace

from tprank.layers.attention import AttentionSpec
from tprank.layers.context import MixerSpec
from tprank.layers.mlp import MlpSpec
from tprank.layers.rotary import Rope
from tprank.models import options
from tprank.models.builder import SpecBuilder, interleaved
from tprank.models.options import Config
from tprank.models.spec import BranchSpec, DecoderSpec, InputEmbeddingSpec, LayerSpec, TransformerSpec
from tprank.weights.checkpoint import Checkpoint


def llama(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    options.require_no_window(config)
    builder = LlamaBuilder(config, checkpoint)
    attentions = builder.attentions(bias=config.attention_bias)
    return builder.decoder(builder.layers(attentions, builder.mlps(bias=config.mlp_bias)))


class LlamaBuilder:
    """Builds specs from a checkpoint that has Llama's names, and a config that has Llama's fields."""

    def __init__(
        self, config: Config, checkpoint: Checkpoint, norm_offset: float = 0.0, epsilon: float | None = None
    ) -> None:
        self.config = config
        self.modules = SpecBuilder(
            checkpoint, config.hidden_size, config.rms_norm_eps if epsilon is None else epsilon, offset=norm_offset
        )
        self.names = [f"model.layers.{layer}" for layer in range(config.num_hidden_layers)]
        self.head_dim = int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    def attentions(
        self, *, rope: Rope | None = None, windows_by_layer: bool = True, **features: bool | None
    ) -> list[AttentionSpec]:
        """Every layer's `attention`, with the config's window, and by default with its rope."""
        rope, windows = (
            rope or options.rope(self.config, self.head_dim),
            options.windows(self.config, by_layer=windows_by_layer),
        )
        layers = zip(self.names, windows, strict=True)
        return [
            replace(self.attention(f"{name}.self_attn", rope, **features), window=window) for name, window in layers
        ]

    def attention(
        self,
        name: str,
        rope: Rope | None,
        *,
        bias: bool | None = False,
        output_bias: bool | None = None,
        head_norms: bool | None = False,
        fused: bool | None = False,
        gated: bool | None = False,
    ) -> AttentionSpec:
        """If it is `gated`, each head's query is followed by as many outputs for its gate."""
        dim, modules = self.head_dim, replace(self.modules, bias=bool(bias))
        heads, kv_heads, gate = self.config.num_attention_heads, options.kv_heads(self.config), None
        if fused:
            query, key, value = modules.fused(f"{name}.qkv_proj", heads, kv_heads, dim)
        else:
            query = modules.linear(f"{name}.q_proj", heads * dim * (2 if gated else 1))
            key, value = (modules.linear(f"{name}.{part}_proj", kv_heads * dim) for part in "kv")
        if gated:
            query, gate = interleaved(query, heads, dim, dim)
        output = modules.linear(f"{name}.o_proj", inputs=heads * dim, bias=output_bias)
        norms = (modules.norm(f"{name}.q_norm", dim), modules.norm(f"{name}.k_norm", dim)) if head_norms else None
        return AttentionSpec(query, key, value, output, dim, dim**-0.5, None, norms, rope, gate=gate)

    def mlp(self, layer: str, *, bias: bool = False, activation_field: str = "hidden_act") -> MlpSpec:
        activation, inner = options.activation(self.config, activation_field), self.config.intermediate_size
        modules = replace(self.modules, bias=bias)
        return modules.mlp(f"{layer}.mlp", "up_proj", "down_proj", inner, activation, "gate_proj")

    def expert(self, name: str, inner: int) -> MlpSpec:
        """The MLP of a shared expert."""
        activation = options.activation(self.config, "hidden_act")
        return self.modules.mlp(name, "up_proj", "down_proj", inner, activation, "gate_proj")

    def with_norms_over_heads(self, attentions: list[AttentionSpec]) -> list[AttentionSpec]:
        """With a norm as wide as all queries, and one as wide as all keys."""

        def normed(name: str, attention: AttentionSpec) -> AttentionSpec:
            query = self.modules.norm(f"{name}.self_attn.q_norm", attention.query.outputs)
            key = self.modules.norm(f"{name}.self_attn.k_norm", attention.key.outputs)
            return replace(attention, qk_norms=(query, key))

        return [normed(*layer) for layer in zip(self.names, attentions, strict=True)]

    def mlps(self, *, bias: bool = False) -> list[MlpSpec]:
        return [self.mlp(name, bias=bias) for name in self.names]

    def layers(self, attentions: Iterable[MixerSpec], mlps: Iterable[MixerSpec], scale: float = 1.0) -> list[LayerSpec]:
        """Pre-norm layers. `scale` is that of every branch."""
        layers = []
        for name, attention, mlp in zip(self.names, attentions, mlps, strict=True):
            plain = self.modules.layer(name, ("input_layernorm", attention), ("post_attention_layernorm", mlp))
            layers.append(LayerSpec([replace(branch, scale=scale) for branch in plain.branches]))
        return layers

    def decoder(self, layers: list[LayerSpec], embedding_scale: float = 1.0) -> DecoderSpec:
        tokens, lm_head = self.modules.embedding_and_head(self.config, "model.embed_tokens")
        embedding = InputEmbeddingSpec(tokens, scale=embedding_scale)
        transformer = TransformerSpec(_with_wider_outliers(layers), self.modules.norm("model.norm"))
        return DecoderSpec(embedding, transformer, lm_head, *options.rope_context(self.config))


def _with_wider_outliers(layers: list[LayerSpec]) -> list[LayerSpec]:
    """The layers, with at least 8 bits for the down projections that make massive activations, or remove them.

    Those are among the first eighth, and the last. In SmolLM2-360M one of them caused a quarter of int4's error.
    """

    def widened(branch: BranchSpec) -> BranchSpec:
        if not isinstance(mlp := branch.mixer, MlpSpec):
            return branch
        return replace(branch, mixer=replace(mlp, down=replace(mlp.down, min_bits=8)))

    chosen = {*range(len(layers) // 8), len(layers) - 1}
    return [
        replace(layer, branches=list(map(widened, layer.branches))) if index in chosen else layer
        for index, layer in enumerate(layers)
    ]
