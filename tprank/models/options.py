"""Config values that several families share. Each is honoured as transformers honours it, or refused."""

from dataclasses import replace
from typing import Any, NoReturn

import torch

from tprank.errors import StartupError
from tprank.kernels.interface import Activation
from tprank.layers.positions import Rope
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.matrix import Matrix

Config = Any
"""A transformers config: its fields depend on the family."""

ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_python": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_fast": Activation.GELU_TANH,
    "gelu_accurate": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "gelu_python_tanh": Activation.GELU_TANH,
    "quick_gelu": Activation.QUICK_GELU,
    "relu": Activation.RELU,
    "tanh": Activation.TANH,
}


def refuse(field: str, value: object, reason: str) -> NoReturn:
    raise StartupError(f"config.json has {field} = {value!r}, which tprank can't serve: {reason}")


def activation(config: Config, field: str) -> Activation:
    name = getattr(config, field)
    if name not in ACTIVATIONS:
        refuse(field, name, f"it has {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def table(checkpoint: Checkpoint, name: str, entries: int, width: int) -> Matrix:
    return replace(Matrix.find(checkpoint, name, entries, width), table=True)


def embedding_and_head(config: Config, checkpoint: Checkpoint, embedding_name: str) -> tuple[Matrix, Matrix]:
    """One object twice if they are tied. Either may stand in for the other, and two that differ are not tied."""
    names = [embedding_name, "lm_head"]
    if checkpoint.find(f"{embedding_name}.qweight"):
        raise StartupError(f"{embedding_name} is quantised: of AWQ and GPTQ modules, tprank reads linear layers only")
    if config.tie_word_embeddings and not checkpoint.find("lm_head.qweight"):
        names = [name for name in names if checkpoint.find(f"{name}.weight")] or [embedding_name]
    found = [table(checkpoint, name, config.vocab_size, config.hidden_size) for name in names]
    embedding, head = found[0], found[-1]
    if config.tie_word_embeddings and (head is embedding or head.equals(embedding)):
        return embedding, embedding
    return embedding, head


def windows(config: Config) -> list[int | None]:
    """Each layer's sliding window, or None where it sees everything."""
    window = getattr(config, "sliding_window", None)
    if window is not None and (not isinstance(window, int) or window < 1):
        refuse("sliding_window", window, "a window is a positive number of tokens, or null")
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return [window] * config.num_hidden_layers
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            refuse("layer_types", kind, "it has full_attention and sliding_attention")
        if kind == "sliding_attention" and window is None:
            refuse("layer_types", kind, "no sliding_window is in force")
    return [window if kind == "sliding_attention" else None for kind in kinds]


def require_no_window(config: Config) -> None:
    """In a family without windows transformers' forward ignores one but its cache doesn't, so it has two answers."""
    for window in windows(config):
        if window is not None and window < config.max_position_embeddings:
            refuse("sliding_window", window, f"{config.model_type} models have no sliding window")


def rope(config: Config, head_dim: int) -> Rope:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters
    kind = parameters.get("rope_type")
    if kind != "default" and kind not in ROPE_INIT_FUNCTIONS:
        refuse("rope_type", kind, f"it has default, {', '.join(ROPE_INIT_FUNCTIONS)}")
    if head_dim % 2:
        refuse("head_dim", head_dim, "rope turns pairs of dimensions")
    if kind != "proportional" and (fraction := parameters.get("partial_rotary_factor")) not in (None, 1):
        refuse("partial_rotary_factor", fraction, f"{config.model_type} models turn whole heads")
    if getattr(config, "rope_interleaved", False):
        refuse("rope_interleaved", True, f"{config.model_type} models pair a head's first half with its second")
    try:
        if kind == "default":
            frequencies, scale = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim), 1.0
        else:
            frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    except (ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as error:
        refuse("rope_parameters", parameters, f"{type(error).__name__}: {error}")
    if frequencies.shape != (head_dim // 2,) or not frequencies.isfinite().all():
        refuse("rope_parameters", parameters, f"they don't give {head_dim // 2} finite frequencies")

    # Dynamic rope changes its frequencies past max_position_embeddings, and longrope past the original length.
    max_context = config.max_position_embeddings
    if kind == "longrope":
        max_context = min(max_context, parameters["original_max_position_embeddings"])
    return Rope(frequencies.float().numpy(), float(scale), max_context)
