"""A model as a family declares it: whole tensors and constants, with no word about ranks."""

import sys
from dataclasses import dataclass, replace
from enum import Enum, auto

from tprank.batch import Floats
from tprank.layers.attention import AttentionSpec
from tprank.layers.mlp import MlpSpec, MoESpec
from tprank.layers.norm import NormSpec
from tprank.weights.matrix import Matrix

UNBOUNDED = sys.maxsize
"""The longest context of a model whose positions need no table and no rope."""


class Wiring(Enum):
    """How a block's branches f and g, with their norms n and m, join the stream x."""

    PRE_NORM = auto()  # x += f(n(x)), then x += g(m(x))
    POST_NORM = auto()  # x = n(x), x += f(x), then x = m(x), x += g(x)
    PARALLEL = auto()  # x += f(n(x)) + g(m(x))
    SANDWICH = auto()  # as PRE_NORM, with another norm on each branch's result


@dataclass(frozen=True)
class BlockSpec:
    attention_norm: NormSpec | None
    attention: AttentionSpec
    mlp_norm: NormSpec | None
    mlp: MlpSpec | MoESpec
    cross_norm: NormSpec | None = None
    cross: AttentionSpec | None = None  # to an encoder's output, with the heads that `attention` has
    result_norms: tuple[NormSpec, NormSpec] | None = None  # a sandwich's

    def __post_init__(self) -> None:
        """Tell each matrix which norm it reads, for the sake of rounding it to integers."""
        readers = [
            ("attention", self.attention_norm, ("query", "key", "value")),
            ("cross", self.cross_norm, ("query",)),
            ("mlp", self.mlp_norm, ("up", "gate", "ups", "gates")),
        ]
        for name, norm, fields in readers:
            if part := getattr(self, name):
                told = {field: _after(norm, getattr(part, field)) for field in fields if getattr(part, field, None)}
                object.__setattr__(self, name, replace(part, **told))


def _after(norm: NormSpec | None, matrix: Matrix | list[Matrix]) -> object:
    if isinstance(matrix, list):
        return [_after(norm, each) for each in matrix]
    return replace(matrix, gains=norm.weight if norm else None, gain_offset=norm.offset if norm else 0.0)


@dataclass(frozen=True)
class StackSpec:
    """Blocks may differ in their constants, but not in their shapes, except that only some may be mixtures."""

    blocks: list[BlockSpec]
    norm: NormSpec | None
    wiring: Wiring = Wiring.PRE_NORM

    @classmethod
    def post_norm(cls, first: NormSpec | None, blocks: list[BlockSpec]) -> "StackSpec":
        """From the embeddings' norm, and blocks in which each norm follows its branch: x = n(x + f(x)).

        Every norm is handed on to the next branch.
        """
        shifted, pending = [], first
        for block in blocks:
            cross_norm, mlp_norm = block.attention_norm, block.cross_norm if block.cross else block.attention_norm
            shifted.append(replace(block, attention_norm=pending, cross_norm=cross_norm, mlp_norm=mlp_norm))
            pending = block.mlp_norm
        return cls(shifted, pending, Wiring.POST_NORM)

    @property
    def width(self) -> int:
        return self.blocks[0].attention.output.outputs

    @property
    def mixtures(self) -> list[MoESpec]:
        return [block.mlp for block in self.blocks if isinstance(block.mlp, MoESpec)]

    def matrices(self) -> list[Matrix]:
        parts = [part for block in self.blocks for part in (block.attention, block.cross, block.mlp) if part]
        return [matrix for part in parts for matrix in part.matrices()]


@dataclass(frozen=True, eq=False)
class InputEmbeddingSpec:
    """From tokens to the stream: widen(norm(scale * tokens[token])) + positions[position]."""

    tokens: Matrix
    positions: Matrix | Floats | None = None  # a learned table, or a computed one
    scale: float = 1.0
    norm: NormSpec | None = None
    widen: Matrix | None = None

    def tables(self) -> list[Matrix]:
        return [table for table in (self.tokens, self.positions) if isinstance(table, Matrix)]


@dataclass(frozen=True)
class DecoderSpec:
    entry: InputEmbeddingSpec
    stack: StackSpec
    head: Matrix  # the same object as the entry's tokens if they are tied
    max_context: int
    stretches_to: int = 0  # a longer context that its positions allow
    narrow: Matrix | None = None  # between the stack and the head
    softcap: float | None = None  # of the logits

    def matrices(self) -> list[Matrix]:
        """Every matrix, once."""
        found = [*self.entry.tables(), self.entry.widen, *self.stack.matrices(), self.narrow, self.head]
        return list(dict.fromkeys(filter(None, found)))


@dataclass(frozen=True)
class EncoderDecoderSpec:
    entry: InputEmbeddingSpec
    stack: StackSpec
    decoder: DecoderSpec
