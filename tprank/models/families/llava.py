"""LLaVA, and the CLIP and SigLIP towers that other vision-language families share."""

from dataclasses import replace
from functools import cache

import numpy as np

from tprank.batch import Floats, Ints
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import Activation
from tprank.models import options
from tprank.models.builder import SpecBuilder
from tprank.models.families import opt
from tprank.models.options import Config
from tprank.models.spec import LayerSpec, ProjectorSpec, TransformerSpec, VisionTowerSpec
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.matrix import Matrix

NAMES = {
    r"^(model\.)?(vision_tower\.vision_model|vision_tower|vision_model)\.": "tower.",
    r"^(model\.)?(multi_modal_projector|connector\.modality_projection)\.": "projector.",
    r"^(model\.)?language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?(language_model\.model|language_model|text_model)\.": "model.",
}
"""From the names of every release of transformers to a language model's own, and the two parts before it."""


def llava(config: Config, checkpoint: Checkpoint) -> VisionTowerSpec:
    vision, layer = config.vision_config, config.vision_feature_layer
    if vision.model_type not in ("clip_vision_model", "siglip_vision_model"):
        options.refuse("vision_config.model_type", vision.model_type, "it supports CLIP's and SigLIP's towers")
    total = vision.num_hidden_layers
    if not isinstance(layer, int) or not 0 < abs(layer) <= total:
        options.refuse("vision_feature_layer", layer, f"it takes the output of one of the {total} layers")
    tower = vision_tower(config, checkpoint, layer % (total + 1), clip=vision.model_type == "clip_vision_model")
    checkpoint.dismiss(r"^tower\.(encoder\.layers|post_layernorm|head)\.")  # what follows the chosen layer
    builder = replace(tower_builder(vision, checkpoint), bias=config.multimodal_projector_bias)
    width = config.text_config.hidden_size
    projector = [
        (builder.linear("projector.linear_1", width), options.activation(config, "projector_hidden_act")),
        (builder.linear("projector.linear_2", width, width), Activation.IDENTITY),
    ]
    first = config.vision_feature_select_strategy == "default"
    return replace(tower, order=lambda *grid: tower.order(*grid)[first:], projector=ProjectorSpec(projector))


def merging_order(down: int, across: int, factor: int) -> Ints:
    """A grid's patches, one square of `factor` by `factor` after another."""
    return np.arange(down * across, dtype=np.int32).reshape(-1, factor, across // factor, factor).swapaxes(1, 2).ravel()


def tower_builder(vision: Config, checkpoint: Checkpoint) -> SpecBuilder:
    return SpecBuilder(checkpoint, vision.hidden_size, vision.layer_norm_eps, centered=True, bias=True, min_bits=8)


def vision_tower(config: Config, checkpoint: Checkpoint, layers: int, *, clip: bool) -> VisionTowerSpec:
    """The first `layers` of a vision Transformer. CLIP's has a class token and a first norm, and no bias on patches."""
    vision = config.vision_config
    if vision.num_channels != 3:
        options.refuse("num_channels", vision.num_channels, "images are RGB")
    builder, width, patch = tower_builder(vision, checkpoint), vision.hidden_size, vision.patch_size
    activation, rows = options.activation(vision, "hidden_act"), (vision.image_size // patch) ** 2 + clip

    def layer_spec(name: str) -> LayerSpec:
        attention = opt.attention(builder, f"{name}.self_attn", vision.num_attention_heads)
        mlp = builder.mlp(f"{name}.mlp", "fc1", "fc2", vision.intermediate_size, activation)
        return builder.layer(name, ("layer_norm1", attention), ("layer_norm2", mlp))

    weight = checkpoint.tensor("tower.embeddings.patch_embedding.weight", width, 3, patch, patch).reshaped(width, -1)
    bias = None if clip else checkpoint.tensor("tower.embeddings.patch_embedding.bias", width)
    table = checkpoint.tensor("tower.embeddings.position_embedding.weight", rows, width)
    first = checkpoint.tensor("tower.embeddings.class_embedding", width) if clip else None

    @cache
    def positions(*grid: int) -> Floats:
        values = widen(table.read())
        if first:
            values[0] += widen(first.read())
        return values

    return VisionTowerSpec(
        side=vision.image_size,
        patch=patch,
        patches=replace(Matrix.whole(weight, bias), precise=True),
        positions=positions,
        rows=rows,
        norm=builder.norm("tower.pre_layrnorm") if clip else None,
        transformer=TransformerSpec([layer_spec(f"tower.encoder.layers.{layer}") for layer in range(layers)], None),
        order=lambda *grid: np.arange(rows, dtype=np.int32),
        merged=1,
        projector=ProjectorSpec([]),
        placeholder=config.image_token_id,
    )
