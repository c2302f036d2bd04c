"""Idefics3 and SmolVLM: a SigLIP tower whose neighbouring patches are merged, in front of a language model."""

from dataclasses import replace
from functools import partial
from typing import Any

from tprank.kernels.interface import Activation
from tprank.models import options
from tprank.models.families.llava import merging_order, tower_builder, vision_tower
from tprank.models.options import Config
from tprank.models.resolved import table
from tprank.models.spec import ProjectorSpec, VisionTowerSpec
from tprank.weights.checkpoint import Checkpoint


def idefics3(config: Config, checkpoint: Checkpoint) -> VisionTowerSpec:
    vision, factor = config.vision_config, config.scale_factor
    tower = vision_tower(config, checkpoint, vision.num_hidden_layers, clip=False)
    grid = tower.side // tower.patch
    if factor < 1 or grid % factor:
        options.refuse("scale_factor", factor, f"it must divide the {grid} patches of a tile's side")
    builder = tower_builder(vision, checkpoint)
    projection = builder.linear("projector.proj", config.text_config.hidden_size, builder.width * factor**2, bias=False)
    indices = table(config, "patch positions", partial(_patch_positions, grid))
    return replace(
        tower,
        positions=lambda *size: tower.positions(*size)[(indices[:, None] * grid + indices).ravel()],
        transformer=replace(tower.transformer, norm=builder.norm("tower.post_layernorm")),
        order=partial(merging_order, factor=factor),
        merged=factor**2,
        projector=ProjectorSpec([(projection, Activation.IDENTITY)]),
    )


def _patch_positions(grid: int) -> Any:
    """transformers finds a patch's position by comparing fractions in float32, which may put it one short."""
    import torch

    steps = torch.arange(grid) * (1 / torch.tensor(grid))
    return torch.bucketize(steps, torch.arange(1 / grid, 1.0, 1 / grid), right=True).numpy()
