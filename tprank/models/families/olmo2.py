"""OLMo 2: Llama's names, a norm on each branch's result alone, and a norm over all queries and one over all keys."""

from tprank.models import options
from tprank.models.families.llama import LlamaBuilder
from tprank.models.options import Config
from tprank.models.spec import BranchSpec, DecoderSpec, LayerSpec
from tprank.weights.checkpoint import Checkpoint


def olmo2(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    options.require_no_window(config)
    builder = LlamaBuilder(config, checkpoint)
    norm, layers = builder.modules.norm, []
    attentions = builder.with_norms_over_heads(builder.attentions(bias=config.attention_bias))
    for name, attention in zip(builder.names, attentions, strict=True):
        first = BranchSpec(None, attention, norm(f"{name}.post_attention_layernorm"))
        second = BranchSpec(None, builder.mlp(name), norm(f"{name}.post_feedforward_layernorm"))
        layers.append(LayerSpec([first, second]))
    return builder.decoder(layers)
