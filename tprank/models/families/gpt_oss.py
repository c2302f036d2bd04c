"""gpt-oss: attention with sinks, and experts with biases and a clamped gate."""

from dataclasses import replace

from tprank.kernels.interface import Activation, Router
from tprank.layers.moe import Experts, MoESpec
from tprank.models import options
from tprank.models.builder import top_k
from tprank.models.families.llama import LlamaBuilder
from tprank.models.options import Config
from tprank.models.spec import DecoderSpec
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.matrix import Matrix


def gpt_oss(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    options.require(config, "swiglu_alpha", 1.702)
    if not config.swiglu_limit > 0:
        options.refuse("swiglu_limit", config.swiglu_limit, "it must be positive")
    builder = LlamaBuilder(config, checkpoint)
    count, inner, width = config.num_local_experts, config.intermediate_size, config.hidden_size

    def mixture(name: str) -> MoESpec:
        """Gates and ups are stored as one matrix, whose outputs alternate."""
        visited, gate = top_k(config, count, Router()), builder.modules.linear(f"{name}.router", count, bias=True)
        both, downs = (
            Matrix.find_stack(checkpoint, f"{name}.experts.{part}", count, *shape, bias=True, transposed=True)
            for part, shape in {"gate_up_proj": (2 * inner, width), "down_proj": (width, inner)}.items()
        )
        experts = Experts([matrix[0::2] for matrix in both], [matrix[1::2] for matrix in both], downs)
        return MoESpec(
            replace(gate, precise=True), Router(), visited, experts, Activation.QUICK_GELU, config.swiglu_limit
        )

    attentions = (
        replace(attention, sinks=checkpoint.tensor(f"{name}.self_attn.sinks", config.num_attention_heads))
        for name, attention in zip(builder.names, builder.attentions(bias=config.attention_bias), strict=True)
    )
    return builder.decoder(builder.layers(attentions, (mixture(f"{name}.mlp") for name in builder.names)))
