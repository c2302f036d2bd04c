"""What a checkpoint holds that tprank has no use for.

If the answers would be wrong without it, the checkpoint is refused. Otherwise it is served, with a warning.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tprank.errors import StartupError
from tprank.kernels.dtypes import widen
from tprank.kernels.interface import STORAGE
from tprank.models import multimodal
from tprank.models.blueprint import Blueprint
from tprank.models.config import brings_code, causal_code, has_native_code, text_fields
from tprank.models.options import refuse
from tprank.models.pooling import classifier, tagger
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.files import ADAPTER_CONFIG, CONFIG, MODULES, PROCESSOR_FILES, has_processor
from tprank.weights.tensors import Tensor

_CONSTANTS = re.compile(
    r"(^|\.)(inv_freq|(cos|sin)_cached|position_ids|token_type_ids|masked_bias|causal_mask|(attn|attention)\.bias"
    r"|_float_tensor|[kv]_scale|(en|de)coder\.version)$"
)
"""Buffers that older releases of transformers or fairseq saved, and that change nothing; and an FP8 cache's scales."""

_ACTIVATION_ROUNDING = r"_(scale|zero_point)$"
_DUAL_CHUNKS = "dual_chunk_attention_config"
_SPARSE = "sparse_attention_config"
_PREDICTION_LAYERS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules", "mtp_num_hidden_layers")

_NAMES_SHOWN = 4


def knows_code(fields: dict[str, Any], trust_remote_code: bool) -> bool:
    """Whether the config names model code that won't run, and transformers has a class of the same name."""
    import transformers

    code = _ignored_code(fields, trust_remote_code)
    return code is not None and code.rpartition(".")[2] in dir(transformers)


def refuse_ignored_settings(fields: dict[str, Any], pools: bool, trust_remote_code: bool, is_known: bool) -> None:
    """Refuses a config that asks for what neither tprank nor transformers computes. `is_known` is `knows_code`."""
    if trust_remote_code and brings_code(fields):
        return
    if sparse := fields.get(_SPARSE) or text_fields(fields).get(_SPARSE):
        refuse(_SPARSE, sparse, "its attention is dense; delete that field to serve the model so")
    code = _ignored_code(fields, trust_remote_code)
    # Models that transformers took in still name their first code. But an embedder's own code often keeps the name of
    # a decoder's class, and makes its attention bidirectional.
    embeds = pools and not classifier.classifies(fields.get("architectures"))
    if code and (embeds or not is_known):
        can_run = brings_code(fields) and not pools
        cure = "read it, then pass --trust-remote-code" if can_run else "tprank can't run it"
        raise StartupError(
            f"{CONFIG} names model code of its own ({code}), which may compute other answers than transformers' "
            f"{fields['model_type']}: {cure}; if you know them to be the same, delete auto_map from {CONFIG}"
        )


def refuse_unused_weights(checkpoint: Checkpoint, fields: dict[str, Any]) -> None:
    """Refuses a checkpoint that has weights within the model's own layers for which its config has no place."""
    unused = _unused_tensors(checkpoint, fields)
    if factor := next((name for name in unused if ".lora_" in name), None):
        raise StartupError(
            f"{checkpoint.source.path} has a PEFT adapter ({factor}) among its weights, so tprank would serve "
            "the untuned base model: give --lora a folder of the adapter alone, or merge it with merge_and_unload()"
        )
    used = checkpoint.stored.keys() - {tensor.name for tensor in checkpoint.unused()}
    served_parts = set(map(_part, used)) - {""}
    harmless = list(_unread_parts(checkpoint, fields))
    if checkpoint.scheme:
        harmless.append(_ACTIVATION_ROUNDING)
    if text_fields(fields).get("num_kv_shared_layers"):  # such layers keep projections that they never use
        harmless.append(r"\.self_attn\.[kv]_")
    lost = [name for name in unused if _part(name) in served_parts and not re.search("|".join(harmless), name)]
    if lost:
        raise StartupError(
            f"the model that {checkpoint.source.config_name} describes has no place for the tensors {_some(lost)}, and "
            "would answer without them: correct the config, or, if that is meant, load the model with transformers and "
            "save it again"
        )


def within_plain_attention(blueprint: Blueprint, fields: dict[str, Any]) -> Blueprint:
    """The blueprint, with a context that ends where dual chunk attention would begin to differ from plain attention."""
    length = _first_chunk(fields)
    if length is None or length >= blueprint.context_limit:
        return blueprint
    return replace(blueprint, max_context=min(length, blueprint.max_context), stretches_to=length)


def unserved_head(checkpoint: Checkpoint, blueprint: Blueprint) -> str | None:
    """A description of the head that an encoder was saved with and is served without, unless it is an embedder too."""
    fields = checkpoint.source.fields
    architectures = fields.get("architectures") or []
    if (
        blueprint.kind != "encoder"
        or classifier.classifies(architectures)
        or (checkpoint.source.path / MODULES).exists()
    ):
        return None
    unused = _unused_tensors(checkpoint, fields)
    if not unused:
        return None
    return f"the head of this {' or '.join(architectures) or fields['model_type']} checkpoint ({_some(unused)})"


def omissions(checkpoint: Checkpoint, blueprint: Blueprint, trust_remote_code: bool) -> Iterator[str]:
    """A warning for each, once `blueprint` has been declared from `checkpoint`."""
    folder, fields = checkpoint.source.path, checkpoint.source.fields
    unused = _unused_tensors(checkpoint, fields)
    parts = _unread_parts(checkpoint, fields)
    if not has_processor(folder):
        parts[r"(^|\.)visual\."] = (
            f"it has no {PROCESSOR_FILES[0]}, so it takes text alone and its tower is left unread"
        )
    for pattern, warning in parts.items():
        if len(others := [name for name in unused if not re.search(pattern, name)]) < len(unused):
            unused = others
            yield warning
    if checkpoint.scheme and checkpoint.scheme.quantises_activations:
        yield "only the weights are taken as this checkpoint quantises them: its rounding of activations is not applied"
    if head := unserved_head(checkpoint, blueprint):
        yield f"tprank doesn't serve {head}, so the model only embeds"
    elif unused:
        model = f"the model that {checkpoint.source.config_name} describes"
        yield f"{model} has no place for the tensors {_some(unused)}, so they are not used"
    if (folder / ADAPTER_CONFIG).exists():
        yield f"{ADAPTER_CONFIG} is not applied, since no adapter's weights lie beside it"
    if not blueprint.pools and (folder / MODULES).exists():
        cause = blueprint.pooling_refusal or "only encoders and native decoders of text embed"
        yield f"{MODULES} is not applied, so this {fields['model_type']} model only writes text: {cause}"
    has_fallen_back = blueprint.path != "native" and has_native_code(fields)
    code = causal_code(fields) if has_fallen_back else _ignored_code(fields, trust_remote_code)
    if code:
        cure = "; --trust-remote-code runs it" if brings_code(fields) else ""
        yield f"the model's own code ({code}) is not run: it is served as transformers' class of that name{cure}"
    if _first_chunk(fields) == blueprint.context_limit:
        yield f"the context ends at {blueprint.context_limit:,} tokens: more would need dual chunk attention"


def _first_chunk(fields: dict[str, Any]) -> int | None:
    """The length of dual chunk attention's first chunk, if the config asks for that attention."""
    chunks = fields.get(_DUAL_CHUNKS)
    if not chunks:
        return None
    size, local = (chunks.get("chunk_size"), chunks.get("local_size", 0)) if isinstance(chunks, dict) else (None, None)
    if not (isinstance(size, int) and isinstance(local, int) and size > local):
        refuse(_DUAL_CHUNKS, chunks, "its chunk_size must be more than its local_size")
    return size - local


def prediction_layers(fields: dict[str, Any]) -> Any:
    """What a config gives as the number of layers of its multi-token prediction head, if anything."""
    return next(filter(None, map(text_fields(fields).get, _PREDICTION_LAYERS)), None)


def _unread_parts(checkpoint: Checkpoint, fields: dict[str, Any]) -> dict[str, str]:
    """Patterns of the tensors that are left unread on purpose, and what to say of each."""
    layers, further = text_fields(fields).get("num_hidden_layers"), prediction_layers(fields)
    numbers = range(layers, layers + min(further, 100)) if isinstance(layers, int) and isinstance(further, int) else ()
    # Some configs have lost the count of those layers, which their first projection still marks.
    marked = re.findall(r"\.layers\.(\d+)\.eh_proj\.", " ".join(checkpoint.stored))
    heads = "|".join([r"(^|\.)mtp", *(rf"\.layers\.{number}\." for number in (*numbers, *marked))])
    parts = {heads: "its multi-token prediction head is left unread, which changes no answer"}
    if fields["model_type"] in multimodal.TYPES:
        parts[multimodal.TOWERS] = "its towers are left unread, so it takes text alone"
    return parts


def _unused_tensors(checkpoint: Checkpoint, fields: dict[str, Any]) -> list[str]:
    def matters(tensor: Tensor) -> bool:
        if _CONSTANTS.search(tensor.name):
            return False
        if fields["model_type"] in classifier.HEADS and tensor.name.split(".")[-3:-2] == ["pooler"]:
            return False  # only a classifier's input
        # AutoGPTQ gives a bias of zeros to layers that have none.
        return not (tensor.name.endswith(".bias") and tensor.dtype in STORAGE) or bool(widen(tensor.read()).any())

    family, architectures = fields["model_type"], fields.get("architectures")
    modules = classifier.modules(family) if classifier.classifies(architectures) else []
    modules += tagger.modules(family) if tagger.tags_tokens(family, architectures) else []
    head = tuple(f"{module}." for module in modules)  # rank 0 alone reads it
    return sorted(tensor.name for tensor in checkpoint.unused() if not tensor.name.startswith(head) and matters(tensor))


def _part(name: str) -> str:
    """The stack of layers that a tensor lies in, or else its module."""
    stack, *within = re.split(r"\.\d+\.", name, maxsplit=1)
    return stack if within else name.rpartition(".")[0]


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def _ignored_code(fields: dict[str, Any], trust_remote_code: bool) -> str | None:
    """The model class that the config maps to code of its own, unless that code is run or tprank has it natively."""
    if (trust_remote_code and brings_code(fields)) or has_native_code(fields):
        return None
    classes = fields["auto_map"] if isinstance(fields.get("auto_map"), dict) else {}
    first = next((code for kind, code in classes.items() if kind.startswith("AutoModel")), None)
    return first and str(classes.get("AutoModelForCausalLM", first))
