"""The native families, each of which declares its models as specs. `FAMILIES` has a record for every `model_type`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from tprank.models import multimodal
from tprank.models.blueprint import Blueprint
from tprank.models.config import text_fields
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
    whisper,
)
from tprank.models.options import Config, refuse
from tprank.models.pooling import decoders
from tprank.models.runtime import decoder, encoder, encoder_decoder, vision
from tprank.models.spec import DecoderSpec, EncoderDecoderSpec, EncoderSpec, VisionTowerSpec
from tprank.weights.checkpoint import Checkpoint

Kind = Literal["decoder", "language model", "encoder", "encoder-decoder", "vision-language"]
"""A "language model" is a decoder of another family's, within a checkpoint of which nothing else is served."""

UNSUPPORTED = {
    "add_cross_attention": "this family has no encoder to attend to",
    "attention_chunk_size": "it doesn't support chunked attention",
    "per_layer_config": "all layers must share one config",
    "pruned_heads": "all layers must have the same heads",
}
"""Fields that any native family's config may have, and that must be absent, false or empty."""


@dataclass(frozen=True)
class Family:
    kind: Kind
    blueprint: Callable[[Config, Checkpoint], Blueprint]
    decoder: Callable[[Config, Checkpoint], DecoderSpec] | None = None  # if the whole model is one
    falls_back: bool = False  # to the transformers backend, if `decoder` refuses the config


def types_of(kind: Kind) -> list[str]:
    return [name for name, family in FAMILIES.items() if family.kind == kind]


def check_fields(fields: dict[str, Any]) -> None:
    """Refuses the fields of a config that no native family honours."""
    model_type = fields["model_type"]
    if model_type in FAMILIES and FAMILIES[model_type].decoder:
        fields = text_fields(fields) if model_type in multimodal.TYPES else fields
        if fields.get("is_causal") not in (None, True):
            refuse("is_causal", fields["is_causal"], "its attention is causal")
        if fields.get("is_encoder_decoder"):
            refuse("is_encoder_decoder", True, "this family has no encoder")
    for field, reason in UNSUPPORTED.items():
        if fields.get(field) and not (field == "per_layer_config" and model_type.startswith("gemma4")):
            refuse(field, fields[field], reason)


def _decoder(declare: Callable[[Config, Checkpoint], DecoderSpec], *, falls_back: bool = False) -> Family:
    return Family("decoder", partial(decoders.blueprint, declare), declare, falls_back)


def _language_model(names: dict[str, str], *, falls_back: bool = False) -> Family:
    """`names` lead from the checkpoint's names of tensors to those of the language model alone."""

    def declare(config: Config, checkpoint: Checkpoint) -> DecoderSpec:
        text = multimodal.language_config(config)
        return _decoder_of(text)(text, checkpoint.renamed(names))

    return Family("language model", lambda *given: decoder.blueprint(declare(*given)), declare, falls_back)


def _encoder(declare: Callable[[Config, Checkpoint], EncoderSpec]) -> Family:
    return Family("encoder", lambda *given: encoder.blueprint(declare(*given)))


def _encoder_decoder(declare: Callable[[Config, Checkpoint], EncoderDecoderSpec]) -> Family:
    return Family("encoder-decoder", lambda *given: encoder_decoder.blueprint(declare(*given)))


def _behind_tower(tower: Callable[[Config, Checkpoint], VisionTowerSpec]) -> Family:
    """A vision-language family whose config says which decoder it has."""

    def blueprint(config: Config, checkpoint: Checkpoint) -> Blueprint:
        text, checkpoint = config.text_config, checkpoint.renamed(llava.NAMES)
        declare = _decoder_of(text)
        check_fields(vars(text))
        text.tie_word_embeddings = config.tie_word_embeddings
        language = declare(text, checkpoint)
        embedding = language.embedding
        if embedding.positions is not None or embedding.norm or embedding.project_in or language.per_layer:
            reason = (
                "a vision-language model's decoder can't have learned positions, an embedding norm or projection, "
                "or per-layer embeddings"
            )
            refuse("text_config.model_type", text.model_type, reason)
        return vision.blueprint(tower(config, checkpoint), language)

    return Family("vision-language", blueprint)


def _qwen_vl(config: Config, checkpoint: Checkpoint) -> Blueprint:
    check_fields(vars(config.text_config))
    return qwen_vl.blueprint(config, checkpoint)


def _decoder_of(text: Config) -> Callable[[Config, Checkpoint], DecoderSpec]:
    """The declaration of the decoder that a larger model's `text_config` describes."""
    family = FAMILIES.get(text.model_type)
    if family is None or family.kind != "decoder" or family.decoder is None:
        refuse("text_config.model_type", text.model_type, f"its native decoders are {', '.join(types_of('decoder'))}")
    return family.decoder


FAMILIES: dict[str, Family] = {
    "llama": _decoder(llama.llama),
    "mistral": _decoder(mistral.mistral),
    "qwen2": _decoder(qwen.qwen2),
    "qwen3": _decoder(qwen.qwen3),
    "phi3": _decoder(phi.phi3),
    "mixtral": _decoder(mistral.mixtral),
    "qwen3_moe": _decoder(qwen.qwen3_moe),
    "gemma2": _decoder(gemma.gemma2),
    "gemma3_text": _decoder(gemma.gemma3_text),
    "gemma4_text": _decoder(gemma4.gemma4_text, falls_back=True),
    "gpt2": _decoder(gpt2.gpt2),
    "gpt_bigcode": _decoder(gpt2.gpt_bigcode),
    "gpt_neox": _decoder(gpt_neox.gpt_neox),
    "bloom": _decoder(bloom.bloom),
    "falcon": _decoder(falcon.falcon),
    "opt": _decoder(opt.opt),
    "granite": _decoder(granite.granite, falls_back=True),
    "smollm3": _decoder(smollm3.smollm3, falls_back=True),
    "olmo2": _decoder(olmo2.olmo2, falls_back=True),
    "granitemoe": _decoder(granite.granitemoe, falls_back=True),
    "qwen2_moe": _decoder(qwen.qwen2_moe, falls_back=True),
    "glm4_moe": _decoder(glm.glm4_moe, falls_back=True),
    "glm4_moe_lite": _decoder(glm.glm4_moe_lite, falls_back=True),
    "minimax_m2": _decoder(minimax.minimax_m2, falls_back=True),
    "gpt_oss": _decoder(gpt_oss.gpt_oss),
    "deepseek_v3": _decoder(deepseek.deepseek_v3, falls_back=True),
    "deepseek_v32": _decoder(deepseek.deepseek_v32),
    "glm_moe_dsa": _decoder(glm.glm_moe_dsa),
    "ministral3": _decoder(mistral.ministral3, falls_back=True),
    "qwen3_next": _decoder(qwen_hybrid.qwen3_next),
    "qwen3_5_text": _decoder(qwen_hybrid.qwen3_5_text),
    "qwen3_5_moe_text": _decoder(qwen_hybrid.qwen3_5_moe_text),
    "granitemoehybrid": _decoder(granite.granitemoehybrid, falls_back=True),
    "nemotron_h": _decoder(nemotron_h.nemotron_h),
    "lfm2": _decoder(lfm2.lfm2, falls_back=True),
    "lfm2_moe": _decoder(lfm2.lfm2_moe),
    "kimi_k2": _language_model({}),
    "kimi_k25": _language_model(multimodal.NAMES),
    "gemma3": _language_model(multimodal.NAMES, falls_back=True),
    "gemma4": _language_model(multimodal.NAMES, falls_back=True),
    "mistral3": _language_model(multimodal.NAMES),
    "t5": _encoder_decoder(t5.t5),
    "bart": _encoder_decoder(bart.bart),
    "marian": _encoder_decoder(bart.marian),
    "whisper": _encoder_decoder(whisper.whisper),
    "bert": _encoder(bert.bert),
    "roberta": _encoder(bert.roberta),
    "xlm-roberta": _encoder(bert.roberta),
    "distilbert": _encoder(bert.distilbert),
    "mpnet": _encoder(bert.mpnet),
    "modernbert": _encoder(modernbert.modernbert),
    "idefics3": _behind_tower(idefics3.idefics3),
    "smolvlm": _behind_tower(idefics3.idefics3),
    "llava": _behind_tower(llava.llava),
    **dict.fromkeys(qwen_vl.TYPES, Family("vision-language", _qwen_vl)),
}
