"""Config values that several families share. Each is honoured as transformers honours it, or refused."""

import math
from typing import Any, NoReturn

import numpy as np

from tprank.errors import StartupError
from tprank.kernels.interface import Activation
from tprank.layers.rotary import Rope
from tprank.models.resolved import ROPE_TYPES, table

Config = Any
"""A `ResolvedConfig`, or on the transformers backend a config of transformers'. Its fields depend on the family."""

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
    "relu2": Activation.RELU_SQUARED,
    "tanh": Activation.TANH,
}


def refuse(field: str, value: object, reason: str) -> NoReturn:
    raise StartupError(f"the model's config has {field} = {value!r}, which tprank can't serve: {reason}")


def require(config: Config, field: str, value: object) -> None:
    """Refuse any other value of a field that may be left out."""
    if (given := getattr(config, field, value)) not in (value, None):
        refuse(field, given, f"it computes {config.model_type} models only with {value!r}")


def count(config: Config, field: str, least: int = 1) -> int:
    if not isinstance(given := getattr(config, field), int) or given < least:
        refuse(field, given, f"it must be a whole number of {least} or more")
    return given


def activation(config: Config, field: str) -> Activation:
    name = getattr(config, field)
    if name not in ACTIVATIONS:
        refuse(field, name, f"it supports {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def head_dim(width: int, heads: int, field: str = "num_attention_heads") -> int:
    """The head size of a family whose heads together are as wide as the model."""
    if heads < 1 or width % heads:
        refuse(field, heads, f"it must divide the width, {width}")
    return width // heads


def kv_heads(config: Config, field: str = "num_key_value_heads") -> int:
    heads: int = getattr(config, field)
    if (heads or 0) < 1 or config.num_attention_heads % heads:
        refuse(field, heads, f"it must divide the {config.num_attention_heads} attention heads")
    return heads


def softcap(config: Config, field: str) -> float | None:
    cap: float | None = getattr(config, field)
    if cap is not None and cap <= 0:
        refuse(field, cap, "a cap is positive, or null")
    return cap


def windows(config: Config, *, by_layer: bool = True) -> list[int | None]:
    """Each layer's sliding window, or None where it sees everything. Not every family reads `layer_types`."""
    window = getattr(config, "sliding_window", None)
    if window is not None and (not isinstance(window, int) or window < 1):
        refuse("sliding_window", window, "a window is a positive number of tokens, or null")
    kinds = getattr(config, "layer_types", None)
    if kinds is None:
        return [window] * config.num_hidden_layers
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            refuse("layer_types", kind, "it supports full_attention and sliding_attention")
        if kind == "sliding_attention" and window is None:
            refuse("layer_types", kind, "no sliding_window is in force")
    found = [window if kind == "sliding_attention" else None for kind in kinds]
    if not by_layer and set(found) != {window}:  # transformers' cache would heed them, and its forward wouldn't
        refuse("layer_types", kinds, f"in {config.model_type} models all layers have the one sliding_window")
    return found


def are_recurrent(config: Config, kind: str = "linear_attention", others: tuple[str, ...] = ()) -> list[bool]:
    """Which of a hybrid's layers are of this kind. The rest have full attention, or are of the `others`."""
    kinds = config.layer_types
    if unknown := set(kinds) - {kind, "full_attention", *others}:
        refuse("layer_types", min(unknown), f"{config.model_type} models have {kind} and full_attention")
    if len(kinds) != config.num_hidden_layers or "full_attention" not in kinds:
        refuse(
            "layer_types", kinds, f"it needs one for each of {config.num_hidden_layers} layers, and one with attention"
        )
    if getattr(config, "sliding_window", None):
        refuse("sliding_window", config.sliding_window, f"{config.model_type} models have no sliding window")
    return [each == kind for each in kinds]


def heads_by_group(config: Config, heads_field: str, groups_field: str) -> tuple[int, int]:
    heads, groups = getattr(config, heads_field), getattr(config, groups_field)
    if groups < 1 or heads < 1 or heads % groups:
        refuse(groups_field, groups, f"it must divide {heads_field}, {heads}")
    return heads, groups


def require_no_window(config: Config) -> None:
    """Refuse a window in a family without them: transformers' forward ignores it, but its cache doesn't."""
    for window in windows(config):
        if window is not None and window < getattr(config, "max_position_embeddings", math.inf):
            refuse("sliding_window", window, f"{config.model_type} models have no sliding window")


def rope(config: Config, head_dim: int, *, partial: bool = False, layer_type: str | None = None) -> Rope:
    """The config's rope. `partial` says that the family can turn only the start of each head."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type")
    scaled_kinds: list[str] = table(config, ROPE_TYPES)
    if kind != "default" and kind not in scaled_kinds:
        refuse("rope_type", kind, f"it supports default, {', '.join(scaled_kinds)}")
    if kind != "proportional" and (fraction := parameters.get("partial_rotary_factor")) not in (None, 1):
        if not partial:
            refuse("partial_rotary_factor", fraction, f"{config.model_type} doesn't support partial RoPE")
        if not 0 < (turned := int(head_dim * fraction)) <= head_dim or turned % 2:
            refuse(
                "partial_rotary_factor", fraction, f"RoPE must rotate an even number of a head's {head_dim} dimensions"
            )
        head_dim = turned
    if head_dim % 2:
        refuse("head_dim", head_dim, "RoPE needs an even number of dimensions")
    if getattr(config, "rope_interleaved", False):
        refuse("rope_interleaved", True, f"{config.model_type} models pair a head's first half with its second")
    found: list[Any] | str
    if kind == "default":
        found = table(config, f"rope {layer_type} of {head_dim}", lambda: _plain_rope(parameters, head_dim))
    else:
        found = table(config, f"rope {layer_type}")
    if isinstance(found, str):
        refuse("rope_parameters", parameters, found)
    frequencies, scale = found
    if frequencies.shape != (head_dim // 2,) or not np.isfinite(frequencies).all():
        refuse("rope_parameters", parameters, f"they don't give {head_dim // 2} finite frequencies")
    return Rope(frequencies, scale)


def _plain_rope(parameters: dict[str, Any], head_dim: int) -> list[Any] | str:
    """The frequencies and scale, or an error. NumPy's powers differ from torch's in some last bits."""
    import torch

    try:
        frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2) / head_dim)
    except (ArithmeticError, KeyError, RuntimeError, TypeError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return [frequencies.float().numpy(), 1.0]


def rope_context(config: Config, stated: int | None = None) -> tuple[int, int]:
    """The default context of a model with rope, and the longest that its rope scaling allows.

    `stated` is the config's length, by default `max_position_embeddings`.
    """
    stated = stated or config.max_position_embeddings
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer = {kind: rope for kind, rope in parameters.items() if isinstance(rope, dict)}
    ropes = list(by_layer.values()) or [parameters]

    # These two change their frequencies past a length, which would outdate the keys in the cache.
    ends = [rope["original_max_position_embeddings"] for rope in ropes if rope.get("rope_type") == "longrope"]
    ends += [stated for rope in ropes if rope.get("rope_type") == "dynamic"]
    if ends:
        return (end := min(stated, *ends)), end

    def scaled(rope: dict[str, Any]) -> int:
        """The recipes for YaRN and linear scaling leave the stated length as it was trained. Configs with a rope for
        each type of layer (Gemma 3) state the scaled one."""
        original = rope.get("original_max_position_embeddings") or (0 if by_layer else stated)
        return int(original * (rope.get("factor") or 1)) if rope.get("rope_type") in ("yarn", "linear") else 0

    # A window's layers never see distances beyond it, so they need no scaling.
    unbounded = [rope for kind, rope in by_layer.items() if kind != "sliding_attention"] or ropes
    return stated, max(stated, min(map(scaled, unbounded)))
