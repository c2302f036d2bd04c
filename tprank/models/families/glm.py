"""GLM-4's mixtures: DeepSeek-V3's MoEs, after Llama's attention or, in the lite one, latent attention."""

from tprank.models import options
from tprank.models.families.deepseek import after_dense, latent_attentions, mlps_or_moes
from tprank.models.families.llama import LlamaBuilder
from tprank.models.options import Config
from tprank.models.spec import DecoderSpec
from tprank.weights.checkpoint import Checkpoint


def glm4_moe(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    options.require_no_window(config)
    builder = LlamaBuilder(config, checkpoint)
    rope = options.rope(config, builder.head_dim, partial=True)
    attentions = builder.attentions(
        bias=config.attention_bias, output_bias=False, head_norms=config.use_qk_norm, rope=rope
    )
    return builder.decoder(builder.layers(attentions, mlps_or_moes(builder, after_dense(config))))


def glm4_moe_lite(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    builder, kinds = LlamaBuilder(config, checkpoint), config.mlp_layer_types
    if len(kinds) != config.num_hidden_layers:
        options.refuse("mlp_layer_types", kinds, f"there are {config.num_hidden_layers} layers")
    mlps = mlps_or_moes(builder, (kind == "sparse" for kind in kinds))
    return builder.decoder(builder.layers(latent_attentions(builder), mlps))
