"""SmolLM3: Llama in which some layers have no positions (NoPE)."""

from dataclasses import replace

from tprank.models import options
from tprank.models.families.llama import LlamaBuilder
from tprank.models.options import Config
from tprank.models.spec import DecoderSpec
from tprank.weights.checkpoint import Checkpoint


def smollm3(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    if len(config.no_rope_layers) < config.num_hidden_layers:
        options.refuse("no_rope_layers", config.no_rope_layers, f"there are {config.num_hidden_layers} layers")
    builder = LlamaBuilder(config, checkpoint)
    # In spite of its name, the field says which layers have rope.
    pairs = zip(builder.attentions(bias=config.attention_bias), config.no_rope_layers, strict=False)
    attentions = [attention if has_rope else replace(attention, rope=None) for attention, has_rope in pairs]
    return builder.decoder(builder.layers(attentions, builder.mlps(bias=config.mlp_bias)))
