"""The head of a `...ForTokenClassification` checkpoint, and what its labels say about where entities begin and end."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tprank.batch import Floats
from tprank.models.options import Config
from tprank.models.pooling.classifier import HEADS, labels_of, normed_dense
from tprank.models.pooling.pooler import Dense, Stage, Vector, softmax
from tprank.weights.checkpoint import Checkpoint

_OUTSIDE = "O"
_PREFIXED = re.compile(r"([BIELSU])[-_](.+)", re.DOTALL)


class Tag(NamedTuple):
    """What a label says of its word, in the BIO, BIOES or BILOU scheme, or with no scheme."""

    entity: str | None  # its type, or None outside any entity
    begins: bool = False
    ends: bool = False


def read_tags(labels: list[str]) -> list[Tag]:
    """Any prefix but B- and I- counts only if another label is of the same type, so E-MAIL alone is a bare label."""
    matches = [_PREFIXED.fullmatch(label) for label in labels]
    uses = Counter(match[2] for match in matches if match)

    def tag(label: str, match: re.Match[str] | None) -> Tag:
        if match and (label.startswith(("B-", "I-")) or uses[match[2]] > 1):
            return Tag(match[2], begins=match[1] in "BSU", ends=match[1] in "ELSU")
        return Tag(None if label == _OUTSIDE else label)

    return list(map(tag, labels, matches))


def spans(tags: Sequence[Tag]) -> Iterator[tuple[str, range]]:
    """Each entity's type and its words. As in transformers, a word that continues no entity begins one."""
    first = 0
    for index, tag in enumerate(tags):
        following = tags[index + 1] if index + 1 < len(tags) else Tag(None)
        if tag.ends or following.begins or following.entity != tag.entity:
            if tag.entity is not None:
                yield tag.entity, range(first, index + 1)
            first = index + 1


@dataclass(frozen=True)
class Tagger:
    tags: list[Tag]
    layers: tuple[Stage, ...]

    @property
    def entity_labels(self) -> list[str]:
        return list(dict.fromkeys(tag.entity for tag in self.tags if tag.entity is not None))

    def __call__(self, states: Floats) -> Vector:
        """The labels' probabilities [tokens, labels], from final states [tokens, width]."""
        x: Vector = states.astype(np.float64)
        for layer in self.layers:
            x = layer(x)
        return softmax(x)


def tags_tokens(family: str, architectures: list[str] | None) -> bool:
    return family in HEADS and any(name.endswith("ForTokenClassification") for name in architectures or [])


def modules(family: str) -> list[str]:
    """The names of the head's layers."""
    return ["head", "classifier"] if family == "modernbert" else ["classifier"]


def read_tagger(config: Config, checkpoint: Checkpoint) -> Tagger | None:
    """The checkpoint's token classifier, if it has one."""
    if not tags_tokens(config.model_type, config.architectures):
        return None
    labels, (*hidden, output) = labels_of(config), modules(config.model_type)
    layers = [layer for name in hidden for layer in normed_dense(config, checkpoint, name)]
    return Tagger(read_tags(labels), (*layers, Dense.read(checkpoint, output, (len(labels), config.hidden_size))))
