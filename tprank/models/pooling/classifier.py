"""The head of a `...ForSequenceClassification` checkpoint: one or two layers on a text's pooled state."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from tprank.errors import InvalidRequest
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
"""Each encoder family's hidden layer, its activation, and its output layer."""

_HEADS: dict[str, tuple[str, Stage, str]] = {
    **HEADS,
    "bart": ("classification_head.dense", np.tanh, "classification_head.out_proj"),
}
_DECODER_HEAD = "score"


@dataclass(frozen=True)
class Classifier:
    labels: list[str]
    logits: Pooler
    scores: Pooler
    padding_id: int | None = None  # a decoder reads its last token that is not this
    start_id: int | None = None  # an encoder-decoder's decoder reads this, and then the text
    eos_id: int | None = None  # up to the last of these

    def input_ids(self, tokens: list[int]) -> list[int]:
        """What the model reads of a text. An encoder-decoder has the whole text as its source too."""
        if self.start_id is None:
            return tokens[: next((end for end in range(len(tokens), 0, -1) if tokens[end - 1] != self.padding_id), 1)]
        if self.eos_id not in tokens:
            raise InvalidRequest(f"the model classifies at its token {self.eos_id}, which the text lacks", "texts")
        return [self.start_id, *tokens[: len(tokens) - 1 - tokens[::-1].index(self.eos_id)]]


def modules(family: str) -> list[str]:
    """The names of the head's layers."""
    return [_HEADS[family][0], _HEADS[family][2]] if family in _HEADS else [_DECODER_HEAD]


def classifies(architectures: list[str] | None) -> bool:
    """Whether the checkpoint has this head. A tagger's has the same names, so only `architectures` can tell."""
    return any(name.endswith("ForSequenceClassification") for name in architectures or [])


def read_classifier(config: Config, checkpoint: Checkpoint, activation: str | None) -> Classifier | None:
    """The checkpoint's classifier, if it has one. `activation` is a cross-encoder's."""
    if not classifies(config.architectures):
        return None
    labels = labels_of(config)
    if len(set(labels)) < len(labels):
        refuse("id2label", Counter(labels).most_common(1)[0][0], "two labels have this name")
    pooling, layers = _head(config, checkpoint)
    logits = Pooler((pooling,), layers, len(labels))
    classifier = Classifier(labels, logits, replace(logits, stages=(*layers, _scoring(config, activation))))
    if config.model_type == "bart":
        return replace(classifier, start_id=config.decoder_start_token_id, eos_id=config.eos_token_id)
    return classifier if config.model_type in HEADS else replace(classifier, padding_id=config.pad_token_id)


def labels_of(config: Config) -> list[str]:
    count = config.num_labels
    if not count or sorted(config.id2label) != list(range(count)):
        refuse("id2label", config.id2label, "labels are numbered from 0, without gaps")
    return [str(config.id2label[index]) for index in range(count)]


def _head(config: Config, checkpoint: Checkpoint) -> tuple[str, tuple[Stage, ...]]:
    """The pooling, and the layers after it."""
    count, width = config.num_labels, config.hidden_size
    if config.model_type not in _HEADS:
        return "lasttoken", (Dense.read(checkpoint, _DECODER_HEAD, (count, width), bias=False),)
    hidden, between, output = _HEADS[config.model_type]
    last = Dense.read(checkpoint, output, (count, width))
    if config.model_type == "modernbert":
        return config.classifier_pooling, (*normed_dense(config, checkpoint, hidden), last)
    pooling = "cls" if config.model_type in HEADS else "lasttoken"
    return pooling, (Dense.read(checkpoint, hidden, (width, width), between), last)


def normed_dense(config: Config, checkpoint: Checkpoint, name: str) -> list[Stage]:
    """The hidden layer of ModernBERT's heads."""
    require(config, "classifier_activation", "gelu")
    width = config.hidden_size
    dense = Dense.read(checkpoint, f"{name}.dense", (width, width), pooler.gelu, config.classifier_bias)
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
