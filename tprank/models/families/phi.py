"""Phi-3: Llama with fused matrices, and a rope that may turn only the start of each head."""

from tprank.layers.mlp import MlpSpec
from tprank.models import options
from tprank.models.families.llama import LlamaBuilder
from tprank.models.options import Config
from tprank.models.spec import DecoderSpec
from tprank.weights.checkpoint import Checkpoint


def phi3(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder, inner = LlamaBuilder(config, checkpoint), config.intermediate_size

    def mlp(name: str) -> MlpSpec:
        gate_up = builder.modules.linear(f"{name}.mlp.gate_up_proj", 2 * inner)
        down = builder.modules.linear(f"{name}.mlp.down_proj", inputs=inner)
        return MlpSpec(gate_up[inner:], down, options.activation(config, "hidden_act"), gate=gate_up[:inner])

    rope = options.rope(config, builder.head_dim, partial=True)
    attentions = builder.attentions(fused=True, rope=rope, windows_by_layer=False)
    return builder.decoder(builder.layers(attentions, map(mlp, builder.names)))
