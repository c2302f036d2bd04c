"""The head of a `...ForSequenceClassification` checkpoint: one or two layers on a text's pooled state."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from tprank.models.options import Config, refuse, require
from tprank.models.pooling import pooler
from tprank.models.pooling.pooler import Dense, LayerNorm, Pooler, Stage, read_floats
from tprank.models.pooling.sentence_transformers import torch_class
from tprank.weights.checkpoint import Checkpoint

_ROBERTA = ("classifier.dense", np.tanh, "classifier.out_proj")
HEADS: dict[str, tuple[str, Stage, str]] = {
    "bert": ("bert.pooler.dense", np.tanh, "classifier"),
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "distilbert": ("pre_classifier", pooler.relu, "classifier"),
    "mpnet": _ROBERTA,
    "modernbert": ("head", pooler.gelu, "classifier"),
}
"""Each family's hidden layer, its activation, and its output layer."""

_DECODER_HEAD = "score"


@dataclass(frozen=True)
class Classifier:
    labels: list[str]
    logits: Pooler
    scores: Pooler
    padding_id: int | None = None  # a decoder reads its last token that is not this

    def length(self, tokens: list[int]) -> int:
        """How many of a text's tokens count."""
        return next((end for end in range(len(tokens), 0, -1) if tokens[end - 1] != self.padding_id), 1)


def modules(family: str) -> list[str]:
    """The names of the head's layers."""
    return [HEADS[family][0], HEADS[family][2]] if family in HEADS else [_DECODER_HEAD]


def classifies(architectures: list[str] | None) -> bool:
    """Whether the checkpoint has this head. A tagger's has the same names, so only `architectures` can tell."""
    return any(name.endswith("ForSequenceClassification") for name in architectures or [])


def read_classifier(config: Config, checkpoint: Checkpoint, activation: str | None) -> Classifier | None:
    """The checkpoint's classifier, if it has one. `activation` is a cross-encoder's."""
    if not classifies(config.architectures):
        return None
    count = config.num_labels
    if not count or sorted(config.id2label) != list(range(count)):
        refuse("id2label", config.id2label, "labels are numbered from 0, without gaps")
    labels = [str(config.id2label[index]) for index in range(count)]
    if len(set(labels)) < count:
        refuse("id2label", Counter(labels).most_common(1)[0][0], "two labels have this name")
    pooling, layers = _head(config, checkpoint)
    logits, padding_id = Pooler((pooling,), layers, count), None if config.model_type in HEADS else config.pad_token_id
    return Classifier(labels, logits, replace(logits, stages=(*layers, _scoring(config, activation))), padding_id)


def _head(config: Config, checkpoint: Checkpoint) -> tuple[str, tuple[Stage, ...]]:
    """The pooling, and the layers after it."""
    count, width = config.num_labels, config.hidden_size
    if config.model_type not in HEADS:
        return "lasttoken", (Dense.read(checkpoint, _DECODER_HEAD, (count, width), bias=False),)
    hidden, between, output = HEADS[config.model_type]
    last = Dense.read(checkpoint, output, (count, width))
    if config.model_type == "modernbert":
        return config.classifier_pooling, (*_normed_dense(config, checkpoint, hidden, between), last)
    return "cls", (Dense.read(checkpoint, hidden, (width, width), between), last)


def _normed_dense(config: Config, checkpoint: Checkpoint, name: str, activation: Stage) -> list[Stage]:
    require(config, "classifier_activation", "gelu")
    width = config.hidden_size
    dense = Dense.read(checkpoint, f"{name}.dense", (width, width), activation, config.classifier_bias)
    bias = read_floats(checkpoint, f"{name}.norm.bias", width) if config.norm_bias else 0.0
    return [dense, LayerNorm(read_floats(checkpoint, f"{name}.norm.weight", width), bias, config.norm_eps)]


def _scoring(config: Config, activation: str | None) -> Stage:
    """transformers' rule, unless a cross-encoder asks for a sigmoid. Its Identity only leaves that to the caller."""
    activation = (
        activation
        or (getattr(config, "sentence_transformers", None) or {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    name = torch_class(str(activation)) if activation else "Identity"
    if name not in ("Identity", "Sigmoid"):
        refuse("activation_fn", activation, "a cross-encoder's may be torch's Identity or Sigmoid")
    if name == "Identity" and config.problem_type == "regression":
        return pooler.identity
    independent = name == "Sigmoid" or config.num_labels == 1 or config.problem_type == "multi_label_classification"
    return pooler.sigmoid if independent else pooler.softmax
