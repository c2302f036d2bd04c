"""From a model's folder to its declaration, by `model_type`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from tprank.errors import StartupError
from tprank.models import decoder, gpt2, llama
from tprank.models.blueprint import Blueprint
from tprank.models.options import Config, refuse
from tprank.models.spec import DecoderSpec
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.files import CONFIG, read_json
from tprank.weights.schemes import read_scheme

DECODERS: dict[str, Callable[[Config, Checkpoint], DecoderSpec]] = {
    "llama": llama.llama,
    "mistral": llama.mistral,
    "qwen2": llama.qwen2,
    "qwen3": llama.qwen3,
    "gpt2": gpt2.gpt2,
    "gpt_bigcode": gpt2.gpt_bigcode,
}



def _decoder(config: Config, checkpoint: Checkpoint) -> Blueprint:
    return decoder.blueprint(declare_decoder(config, checkpoint))


FAMILIES: dict[str, Callable[[Config, Checkpoint], Blueprint]] = {
    **dict.fromkeys(DECODERS, _decoder),
}

UNSUPPORTED = {
    "add_cross_attention": "this family has no encoder to attend to",
    "attention_chunk_size": "it has no chunked attention",
    "per_layer_config": "all layers must share one config",
    "pruned_heads": "all layers must have the same heads",
    "transformers_weights": "it reads model.safetensors, or the files that its index names",
}
"""Fields that any family's config may have, and that must be absent, false or empty."""


def declare(folder: Path, trust_remote_code: bool = False) -> tuple[str, Checkpoint, Blueprint]:
    """The model's family, checkpoint and blueprint. Every tensor's presence and shape is checked; none is loaded."""
    config = read_config(folder)
    fields = read_json(folder / CONFIG)
    checkpoint = Checkpoint(folder, read_scheme(fields))
    return fields["model_type"], checkpoint, FAMILIES[fields["model_type"]](config, checkpoint)


def declare_decoder(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    """A language model of one of the DECODERS, alone or as a part of another model."""
    return DECODERS[config.model_type](config, checkpoint)


def read_config(folder: Path) -> Config:
    """The config of a model that tprank can serve, as far as that can be told without its weights."""
    fields = read_json(folder / CONFIG)
    family = fields.get("model_type")
    if not isinstance(family, str) or family not in FAMILIES:
        refuse("model_type", family, f"its families are {', '.join(FAMILIES)}")
    _check_common(fields)
    read_scheme(fields)
    return _parse(folder)


def _check_common(fields: dict[str, Any]) -> None:
    if fields["model_type"] in DECODERS:
        if fields.get("is_causal") not in (None, True):
            refuse("is_causal", fields["is_causal"], "its attention is causal")
        if fields.get("is_encoder_decoder"):
            refuse("is_encoder_decoder", True, "this family has no encoder")
    for field, reason in UNSUPPORTED.items():
        if fields.get(field):
            refuse(field, fields[field], reason)


def _parse(folder: Path) -> Config:
    """transformers supplies the defaults, and reads the layouts of older releases."""
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # its validators raise types of their own
        raise StartupError(f"transformers rejects {folder / CONFIG}: {' '.join(str(error).split())}") from error
    for field in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "max_position_embeddings"):
        if getattr(config, field, 1) < 1:
            refuse(field, getattr(config, field), "it must be positive")
    return config
