"""Whether a native decoder writes text, pools its final states, or does both."""

import copy
from collections.abc import Callable
from dataclasses import replace

from tprank.errors import StartupError
from tprank.models.blueprint import Blueprint
from tprank.models.options import Config, refuse
from tprank.models.pooling.classifier import classifies
from tprank.models.pooling.sentence_transformers import SentenceTransformersConfig
from tprank.models.runtime import decoder
from tprank.models.spec import DecoderSpec
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.files import MODULES


def blueprint(
    declare: Callable[[Config, Checkpoint], DecoderSpec], config: Config, checkpoint: Checkpoint
) -> Blueprint:
    """A classifier's head or sentence-transformers' files make it pool. It writes as long as it has an LM head."""
    is_classifier = classifies(config.architectures)
    if not (is_classifier or (checkpoint.source.path / MODULES).exists()):
        return decoder.blueprint(declare(config, checkpoint))
    if not is_classifier and (config.tie_word_embeddings or any(map(checkpoint.has_weight, ("lm_head", "embed_out")))):
        spec = declare(config, checkpoint)
        hindrance = _hindrance(config, checkpoint, spec)
        return replace(decoder.blueprint(replace(spec, pools=not hindrance)), pooling_refusal=hindrance)
    headless = copy.copy(config)
    headless.tie_word_embeddings = True
    spec = declare(headless, checkpoint)
    _require_plain_states(spec)
    return decoder.blueprint(replace(spec, has_lm_head=False, pools=True))


def _hindrance(config: Config, checkpoint: Checkpoint, spec: DecoderSpec) -> str:
    """What keeps a model that writes from embedding too, if anything."""
    try:
        _require_plain_states(spec)
        usage = SentenceTransformersConfig.read(checkpoint.source.path, config.hidden_size)
    except StartupError as error:
        return str(error)
    if usage.prompted == "classify":
        return "a cross-encoder needs a sequence-classification head"
    return "do_lower_case would change its prompts too" if usage.lower_case else ""


def _require_plain_states(spec: DecoderSpec) -> None:
    if spec.project_out:
        refuse("word_embed_proj_dim", spec.project_out.outputs, "it pools states only at the model's own width")
