"""The towers of Idefics3 (SmolVLM too) and of LLaVA, and where their checkpoints keep the language model."""

from dataclasses import replace

import numpy as np
import torch

from tprank.batch import Floats
from tprank.kernels.interface import Activation
from tprank.kernels.tensors import widen
from tprank.models import options
from tprank.models.builder import SpecBuilder
from tprank.models.families import opt
from tprank.models.options import Config
from tprank.models.spec import BranchSpec, LayerSpec, TransformerSpec, VisionTowerSpec
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.matrix import Matrix

NAMES = {
    r"^(model\.)?(vision_tower\.vision_model|vision_tower|vision_model)\.": "tower.",
    r"^(model\.)?(multi_modal_projector|connector\.modality_projection)\.": "projector.",
    r"^(model\.)?language_model\.lm_head\.": "lm_head.",
    r"^(model\.)?(language_model\.model|language_model|text_model)\.": "model.",
}
"""From the names of every release of transformers to a language model's own, and the two parts before it."""


def idefics3(config: Config, checkpoint: Checkpoint) -> VisionTowerSpec:
    vision, factor = config.vision_config, config.scale_factor
    tower = _tower(config, checkpoint, vision.num_hidden_layers, clip=False)
    grid = tower.side // tower.patch
    if factor < 1 or grid % factor:
        options.refuse("scale_factor", factor, f"it must divide the {grid} patches of a tile's side")
    builder = _builder(vision, checkpoint)
    projection = builder.linear("projector.proj", config.text_config.hidden_size, builder.width * factor**2, bias=False)
    # A patch's position is found by comparing fractions in float32, which for some sizes puts it one short.
    steps = torch.arange(grid) * (1 / torch.tensor(grid))
    places = torch.bucketize(steps, torch.arange(1 / grid, 1.0, 1 / grid), right=True).numpy()
    return replace(
        tower,
        positions=lambda: tower.positions()[(places[:, None] * grid + places).ravel()],
        transformer=replace(tower.transformer, norm=builder.norm("tower.post_layernorm")),
        order=np.arange(grid**2).reshape(-1, factor, grid // factor, factor).swapaxes(1, 2).ravel().tolist(),
        merged=factor**2,
        projector=[(projection, Activation.IDENTITY)],
    )


def llava(config: Config, checkpoint: Checkpoint) -> VisionTowerSpec:
    vision, layer = config.vision_config, config.vision_feature_layer
    if vision.model_type not in ("clip_vision_model", "siglip_vision_model"):
        options.refuse("vision_config.model_type", vision.model_type, "it has CLIP's and SigLIP's towers")
    total = vision.num_hidden_layers
    if not isinstance(layer, int) or not 0 < abs(layer) <= total:
        options.refuse("vision_feature_layer", layer, f"it takes the output of one of the {total} layers")
    tower = _tower(config, checkpoint, layer % (total + 1), clip=vision.model_type == "clip_vision_model")
    checkpoint.dismiss(r"^tower\.(encoder\.layers|post_layernorm|head)\.")  # what follows the chosen layer
    builder, width = (
        replace(_builder(vision, checkpoint), bias=config.multimodal_projector_bias),
        config.text_config.hidden_size,
    )
    projector = [
        (builder.linear("projector.linear_1", width), options.activation(config, "projector_hidden_act")),
        (builder.linear("projector.linear_2", width, width), Activation.IDENTITY),
    ]
    return replace(tower, order=tower.order[config.vision_feature_select_strategy == "default" :], projector=projector)


def _builder(vision: Config, checkpoint: Checkpoint) -> SpecBuilder:
    return SpecBuilder(checkpoint, vision.hidden_size, vision.layer_norm_eps, centered=True, bias=True, delicate=True)


def _tower(config: Config, checkpoint: Checkpoint, layers: int, *, clip: bool) -> VisionTowerSpec:
    """The first `layers` of a vision Transformer. CLIP's has a class token and a first norm, and no bias on patches."""
    vision = config.vision_config
    if vision.num_channels != 3:
        options.refuse("num_channels", vision.num_channels, "images are RGB")
    builder, width, patch = _builder(vision, checkpoint), vision.hidden_size, vision.patch_size
    activation, rows = options.activation(vision, "hidden_act"), (vision.image_size // patch) ** 2 + clip

    def layer_spec(name: str) -> LayerSpec:
        attention = opt.attention(builder, f"{name}.self_attn", vision.num_attention_heads)
        mlp = builder.mlp(f"{name}.mlp", "fc1", "fc2", vision.intermediate_size, activation)
        first, second = builder.norm(f"{name}.layer_norm1"), builder.norm(f"{name}.layer_norm2")
        return LayerSpec([BranchSpec(first, attention), BranchSpec(second, mlp)])

    weight = checkpoint.tensor("tower.embeddings.patch_embedding.weight", width, 3, patch, patch).reshaped(width, -1)
    bias = None if clip else checkpoint.tensor("tower.embeddings.patch_embedding.bias", width)
    table = checkpoint.tensor("tower.embeddings.position_embedding.weight", rows, width)
    first = checkpoint.tensor("tower.embeddings.class_embedding", width) if clip else None

    def positions() -> Floats:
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
        order=list(range(rows)),
        merged=1,
        projector=[],
        placeholder=config.image_token_id,
    )
