"""What a checkpoint holds that tprank serves it without.

None of it makes an answer differ from transformers' for the same task, so it is served, with a warning for each.
"""

import re
from collections.abc import Iterator
from typing import Any

from tprank.kernels.interface import STORAGE
from tprank.kernels.tensors import widen
from tprank.models import multimodal
from tprank.models.blueprint import Blueprint
from tprank.models.config import brings_code, has_native_code, read_fields, text_fields
from tprank.models.pooling import classifier
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, MODULES
from tprank.weights.tensors import Tensor

_CONSTANTS = re.compile(
    r"(^|\.)(inv_freq|position_ids|token_type_ids|masked_bias|causal_mask|(attn|attention)\.bias|_float_tensor|[kv]_scale)$"
)
"""Buffers that older releases of transformers saved, and that follow from the config; and an FP8 cache's scales."""

_IGNORED_FIELDS = ("dual_chunk_attention_config", "sparse_attention_config")
"""Fields that change what other engines compute, and that transformers ignores."""

_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")

_NAMES_SHOWN = 4


def omissions(checkpoint: Checkpoint, blueprint: Blueprint, trust_remote_code: bool) -> Iterator[str]:
    """A warning for each, once `blueprint` has been declared from `checkpoint`."""
    folder, fields = checkpoint.folder, read_fields(checkpoint.folder)
    unused = _unused_tensors(checkpoint, blueprint, fields)
    for pattern, warning in _unread_parts(fields).items():
        if len(others := [name for name in unused if not re.search(pattern, name)]) < len(unused):
            unused = others
            yield warning
    if checkpoint.scheme and checkpoint.scheme.quantises_activations:
        yield "only the weights are taken as this checkpoint quantises them: its rounding of activations is not applied"
    if unused:
        more = f" and {len(unused) - _NAMES_SHOWN} more" if len(unused) > _NAMES_SHOWN else ""
        names, saved_as = ", ".join(unused[:_NAMES_SHOWN]) + more, " or ".join(fields.get("architectures") or ())
        if blueprint.kind == "encoder" and saved_as and not classifier.classifies([saved_as]):
            yield f"this {saved_as} checkpoint only embeds, without its head: tprank doesn't use the tensors {names}"
        else:
            yield f"the model that {CONFIG} describes has no place for the tensors {names}, so they are not used"
    for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS):
        if (folder / name).exists():
            yield f"{name} is half of a PEFT adapter, and is not applied: the answers are the base weights' alone"
    if not blueprint.pools and (folder / MODULES).exists():
        cause = blueprint.unpooled or "only encoders and native decoders of text embed"
        yield f"{MODULES} is not applied, so this {fields['model_type']} model only writes text: {cause}"
    is_heeded = (trust_remote_code and brings_code(fields)) or (blueprint.path == "native" and has_native_code(fields))
    if (code := _model_code(fields)) and not is_heeded:
        cure = "; --trust-remote-code runs it" if brings_code(fields) else ""
        yield f"the model's own code ({code}) is not run: it is served as transformers' {fields['model_type']}{cure}"
    for field in _IGNORED_FIELDS:
        if fields.get(field):
            yield f"{CONFIG} has a {field}, which is not applied, as in transformers"


def _unread_parts(fields: dict[str, Any]) -> dict[str, str]:
    """Patterns of the tensors that are left unread on purpose, and what to say of each."""
    text = text_fields(fields)
    layers, further = text.get("num_hidden_layers"), next(filter(None, map(text.get, _PREDICTION_LAYERS)), None)
    numbers = range(layers, layers + min(further, 100)) if isinstance(layers, int) and isinstance(further, int) else ()
    heads = "|".join([r"(^|\.)mtp", *(rf"\.layers\.{number}\." for number in numbers)])
    parts = {heads: "its multi-token prediction head is left unread, which changes no answer"}
    if fields["model_type"] in multimodal.TYPES:
        parts[multimodal.TOWERS] = "its towers are left unread, so it takes text alone"
    return parts


def _unused_tensors(checkpoint: Checkpoint, blueprint: Blueprint, fields: dict[str, Any]) -> list[str]:
    def matters(tensor: Tensor) -> bool:
        if _CONSTANTS.search(tensor.name):
            return False
        if blueprint.kind == "encoder" and tensor.name.split(".")[-3:-2] == ["pooler"]:  # only a classifier's input
            return False
        # AutoGPTQ gives a bias of zeros to layers that have none.
        return not (tensor.name.endswith(".bias") and tensor.dtype in STORAGE) or bool(widen(tensor.read()).any())

    head: tuple[str, ...] = ()
    if classifier.classifies(fields.get("architectures")):  # rank 0 alone reads it
        head = tuple(f"{module}." for module in classifier.modules(fields["model_type"]))
    return sorted(tensor.name for tensor in checkpoint.unused() if not tensor.name.startswith(head) and matters(tensor))


def _model_code(fields: dict[str, Any]) -> str | None:
    """The first model class that the config maps to code of its own."""
    classes = fields["auto_map"] if isinstance(fields.get("auto_map"), dict) else {}
    return next((str(code) for kind, code in classes.items() if kind.startswith("AutoModel")), None)
