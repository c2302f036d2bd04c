"""A model's sizes, from its config alone: nobody should download a model to learn that it doesn't fit."""

import torch
from transformers import AutoModelForCausalLM

from tprank.errors import StartupError
from tprank.models.registry import DECODERS, read_config
from tprank.planner.costs import BYTES_A_WEIGHT, Shape
from tprank.settings import Settings
from tprank.weights.hub import fetch


def shape_of(settings: Settings) -> Shape:
    config = read_config(fetch(settings.model, settings.revision, weights=False))
    if config.model_type not in DECODERS or hasattr(config, "num_experts_per_tok") or settings.uses_torch:
        raise StartupError(
            "plan knows the costs of dense decoders of the native families, on the native kernels; for this "
            f"{config.model_type} model, serve it with a few rank counts and measure"
        )
    stored = str(config.dtype or "float32").removeprefix("torch.")
    weights: str = settings.weights
    table_weights = {"auto": stored, "int4": "int8"}.get(weights, weights)
    if weights == "auto":
        weights = "int4" if getattr(config, "quantization_config", None) else stored
    if table_weights not in BYTES_A_WEIGHT:
        raise StartupError(f"the model's config gives its type as {stored}; choose one with --weights")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    head = model.get_output_embeddings().weight
    embeddings = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    tables = sum(weight.numel() for weight in embeddings if weight is not head)
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return Shape(
        weights=weights,
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        hidden=max(
            size for weight in model.base_model.parameters() if weight not in embeddings for size in weight.shape
        ),
        kv_width=getattr(config, "num_key_value_heads", heads) * head_dim,
        body=sum(weight.numel() for weight in model.parameters()) - head.numel() - tables,
        head=head.numel(),
        tables=tables,
        table_weights=table_weights,
    )
