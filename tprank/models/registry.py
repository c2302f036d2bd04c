"""From a model's folder to its blueprint: by `model_type` if it is of a native family, otherwise by the adapter."""

import json
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from tprank.errors import StartupError
from tprank.models import lora_folder, multimodal, omissions
from tprank.models.blueprint import Blueprint
from tprank.models.config import KIMI, brings_code, has_native_code, parse, read_fields, text_fields
from tprank.models.families import (
    bart,
    bert,
    bloom,
    deepseek,
    falcon,
    gemma,
    gemma4,
    glm,
    gpt2,
    gpt_neox,
    gpt_oss,
    granite,
    idefics3,
    lfm2,
    llama,
    llava,
    minimax,
    mistral,
    modernbert,
    nemotron_h,
    olmo2,
    opt,
    phi,
    qwen,
    qwen_hybrid,
    qwen_vl,
    smollm3,
    t5,
)
from tprank.models.options import Config, refuse
from tprank.models.pooling import decoders
from tprank.models.pooling.classifier import classifies
from tprank.models.runtime import decoder, encoder, encoder_decoder, vision
from tprank.models.spec import DecoderSpec
from tprank.weights.checkpoint import BlankCheckpoint, Checkpoint
from tprank.weights.schemes import read_scheme

DECODERS: dict[str, Callable[[Config, Checkpoint], DecoderSpec]] = {
    "llama": llama.llama,
    "mistral": mistral.mistral,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "phi3": phi.phi3,
    "mixtral": mistral.mixtral,
    "qwen3_moe": qwen.qwen3_moe,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3_text,
    "gemma4_text": gemma4.gemma4_text,
    "gpt2": gpt2.gpt2,
    "gpt_bigcode": gpt2.gpt_bigcode,
    "gpt_neox": gpt_neox.gpt_neox,
    "bloom": bloom.bloom,
    "falcon": falcon.falcon,
    "opt": opt.opt,
    "granite": granite.granite,
    "smollm3": smollm3.smollm3,
    "olmo2": olmo2.olmo2,
    "granitemoe": granite.granitemoe,
    "qwen2_moe": qwen.qwen2_moe,
    "glm4_moe": glm.glm4_moe,
    "glm4_moe_lite": glm.glm4_moe_lite,
    "minimax_m2": minimax.minimax_m2,
    "gpt_oss": gpt_oss.gpt_oss,
    "deepseek_v3": deepseek.deepseek_v3,
    "qwen3_next": qwen_hybrid.qwen3_next,
    "qwen3_5_text": qwen_hybrid.qwen3_5_text,
    "qwen3_5_moe_text": qwen_hybrid.qwen3_5_moe_text,
    "granitemoehybrid": granite.granitemoehybrid,
    "nemotron_h": nemotron_h.nemotron_h,
    "lfm2": lfm2.lfm2,
}
ENCODER_DECODERS = {"t5": t5.t5, "bart": bart.bart, "marian": bart.marian}
ENCODERS = {
    "bert": bert.bert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
    "distilbert": bert.distilbert,
    "mpnet": bert.mpnet,
    "modernbert": modernbert.modernbert,
}
TOWERS = {"idefics3": idefics3.idefics3, "smolvlm": idefics3.idefics3, "llava": llava.llava}
TOWERS |= dict.fromkeys(qwen_vl.TYPES, qwen_vl.tower)
_WITH_DECODERS = (*DECODERS, *KIMI, *multimodal.TYPES)

UNSUPPORTED = {
    "add_cross_attention": "this family has no encoder to attend to",
    "attention_chunk_size": "it has no chunked attention",
    "per_layer_config": "all layers must share one config",
    "pruned_heads": "all layers must have the same heads",
}
"""Fields that any native family's config may have, and that must be absent, false or empty."""

_OR_ADAPTER = (
    "granite",
    "smollm3",
    "olmo2",
    "granitemoe",
    "qwen2_moe",
    "glm4_moe",
    "glm4_moe_lite",
    "minimax_m2",
    "deepseek_v3",
    "granitemoehybrid",
    "lfm2",
    "gemma3",
    "gemma4",
    "gemma4_text",
)
"""Families that take the adapter if their native declaration refuses the config.
It can't serve recurrent layers, so with those the refusal stands."""

_RECURRENT = {"linear_attention", "conv"}

_LARGE_ACTIVATIONS = ("t5", "gemma")
_OTHER_HEADS = ("Classification", "QuestionAnswering", "MultipleChoice", "MaskedLM")


def declare(
    folder: Path, trust_remote_code: bool = False, lora: Path | None = None
) -> tuple[str, Checkpoint, Blueprint]:
    """The model's family, checkpoint and blueprint. Every tensor's presence and shape is checked; none is loaded."""
    fields, config = read_fields(folder), read_config(folder, trust_remote_code)
    make_blueprint = _choose_path(folder, config, trust_remote_code)
    checkpoint = Checkpoint(folder, read_scheme(fields), lora)
    blueprint = make_blueprint(checkpoint)
    if lora and classifies(config.architectures):
        raise StartupError("can't be merged into a classifier: use PEFT's merge_and_unload()", "lora")
    if lora:
        lora_folder.require_same_settings(lora, folder, config)
    omissions.refuse_ignored_settings(fields, blueprint.pools, trust_remote_code)
    omissions.refuse_unused_weights(checkpoint, fields)
    blueprint = omissions.within_plain_attention(blueprint, fields)
    outgrows_float16 = config.get_text_config().model_type.startswith(_LARGE_ACTIVATIONS)
    return fields["model_type"], checkpoint, replace(blueprint, outgrows_float16=outgrows_float16)


def check_config(folder: Path, trust_remote_code: bool = False) -> None:
    """Raises whatever `declare` would raise about the config, and needs no weights."""
    make_blueprint = _choose_path(folder, read_config(folder, trust_remote_code), trust_remote_code)
    fields = read_fields(folder)
    read_scheme(fields)
    pools = _is_native(folder, trust_remote_code) and make_blueprint(BlankCheckpoint(folder)).pools
    omissions.refuse_ignored_settings(fields, pools, trust_remote_code)


def _choose_path(folder: Path, config: Config, trust_remote_code: bool) -> Callable[[Checkpoint], Blueprint]:
    """The function that declares this model. Call it before `read_scheme`, whose cure is the 16-bit checkpoint: that is
    no cure for an architecture that the adapter's proof refuses."""
    family = (fields := read_fields(folder))["model_type"]
    if not _is_native(folder, trust_remote_code):
        from tprank.models import transformers_backend

        trust_remote_code &= not has_native_code(fields)
        called = transformers_backend.prove(config, trust_remote_code)
        return lambda checkpoint: transformers_backend.blueprint(config, checkpoint, trust_remote_code, called)
    if family in DECODERS:
        return lambda checkpoint: decoders.blueprint(DECODERS[family], config, checkpoint)
    if family in _WITH_DECODERS:
        return lambda checkpoint: decoder.blueprint(_decoder(family, config, checkpoint))
    if family in ENCODER_DECODERS:
        return lambda checkpoint: encoder_decoder.blueprint(ENCODER_DECODERS[family](config, checkpoint))
    if family in ENCODERS:
        return lambda checkpoint: encoder.blueprint(ENCODERS[family](config, checkpoint))
    if family in qwen_vl.TYPES:
        return lambda checkpoint: _qwen_vl(config, checkpoint.renamed(qwen_vl.NAMES))
    return lambda checkpoint: _vision_language(config, checkpoint.renamed(llava.NAMES))


def _decoder(family: str, config: Config, checkpoint: Checkpoint) -> DecoderSpec:
    text = multimodal.language_config(config)
    if text.model_type not in DECODERS:
        refuse("text_config.model_type", text.model_type, f"its native decoders are {', '.join(DECODERS)}")
    named = checkpoint.renamed(multimodal.NAMES) if family in multimodal.TYPES else checkpoint
    return DECODERS[text.model_type](text, named)


def read_config(folder: Path, trust_remote_code: bool = False) -> Config:
    """The model's config, unless its type, head or quantisation already rules it out."""
    fields = read_fields(folder)
    native, family = _is_native(folder, trust_remote_code), fields["model_type"]
    if fields.get("transformers_weights"):
        refuse("transformers_weights", fields["transformers_weights"], "it reads weights from files of the usual names")
    if native:
        _check_native(fields)
        read_scheme(fields)
    config = parse(folder, fields, trust_remote_code)
    if not native and config.is_encoder_decoder:
        refuse("model_type", family, f"its encoder-decoders are {', '.join(ENCODER_DECODERS)}")
    for name in () if native and family in ENCODERS else config.architectures or ():
        if name.endswith(_OTHER_HEADS) and not (native and family in DECODERS and classifies([name])):
            others = f"it classifies sequences with its native decoders, and with {', '.join(ENCODERS)}"
            refuse("architectures", name, f"that head writes no text; {others}")
    return config


def _is_native(folder: Path, trust_remote_code: bool) -> bool:
    fields = read_fields(folder)
    family = fields["model_type"]
    if trust_remote_code and brings_code(fields):
        return False
    if family in _OR_ADAPTER and not deepseek.routes_otherwise(fields):
        return _stays_native(folder, json.dumps(fields), trust_remote_code)
    if family in ENCODERS:  # BERT, BART and their kin can also be saved as decoders
        return not fields.get("is_decoder")
    if family in ENCODER_DECODERS:
        return fields.get("is_encoder_decoder") is not False
    return family in _WITH_DECODERS or family in TOWERS


@lru_cache(1)  # a large mixture takes seconds
def _stays_native(folder: Path, config_text: str, trust_remote_code: bool) -> bool:
    config = parse(folder, fields := json.loads(config_text), trust_remote_code)
    try:
        _check_native(fields)
        _decoder(fields["model_type"], config, BlankCheckpoint(folder))
    except StartupError:
        return not _RECURRENT.isdisjoint(getattr(config, "layer_types", None) or ())
    return True


def _check_native(fields: dict[str, Any]) -> None:
    if (family := fields["model_type"]) in _WITH_DECODERS:
        fields = text_fields(fields) if family in multimodal.TYPES else fields
        if fields.get("is_causal") not in (None, True):
            refuse("is_causal", fields["is_causal"], "its attention is causal")
        if fields.get("is_encoder_decoder"):
            refuse("is_encoder_decoder", True, "this family has no encoder")
    for field, reason in UNSUPPORTED.items():
        if fields.get(field) and not (field == "per_layer_config" and family.startswith("gemma4")):
            refuse(field, fields[field], reason)


def _qwen_vl(config: Config, checkpoint: Checkpoint) -> Blueprint:
    _check_native(config.text_config.to_dict())
    return vision.blueprint(qwen_vl.tower(config, checkpoint), qwen_vl.language(config, checkpoint))


def _vision_language(config: Config, checkpoint: Checkpoint) -> Blueprint:
    text = config.text_config
    if text.model_type not in DECODERS:
        refuse("text_config.model_type", text.model_type, f"behind a tower it has {', '.join(DECODERS)}")
    _check_native(text.to_dict())
    text.tie_word_embeddings = config.tie_word_embeddings
    language = DECODERS[text.model_type](text, checkpoint)
    embedding = language.embedding
    if embedding.positions is not None or embedding.norm or embedding.project_in or language.per_layer:
        refuse("text_config.model_type", text.model_type, "behind a tower it has families with a plain embedding")
    return vision.blueprint(TOWERS[config.model_type](config, checkpoint), language)
