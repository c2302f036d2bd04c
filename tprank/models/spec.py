"""A model as a family declares it: whole tensors and constants, with no word about ranks."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

from tprank.batch import Floats, Ints
from tprank.kernels.interface import Activation
from tprank.layers.attention import CrossAttentionSpec, SelfAttentionSpec
from tprank.layers.context import MixerSpec
from tprank.layers.indexer import IndexerSpec
from tprank.layers.mlp_and_moe import MlpAndMoESpec
from tprank.layers.moe import MoESpec
from tprank.layers.norm import NormSpec
from tprank.layers.per_layer_embedding import PerLayerEmbeddingSpec
from tprank.layers.recurrent import RecurrentSpec
from tprank.weights.matrix import Matrix
from tprank.weights.tensors import Tensor

M = TypeVar("M", bound=MixerSpec)

UNBOUNDED = sys.maxsize
"""The longest context of a model whose positions need no table and no rope."""


@dataclass(frozen=True)
class BranchSpec:
    """A residual branch: x += scale * post_norm(mixer(norm(x))). Either norm may be left out."""

    norm: NormSpec | None
    mixer: MixerSpec
    post_norm: NormSpec | None = None
    scale: float = 1.0
    normed_residual: bool = False  # the result is added to norm(x), which takes the place of x


@dataclass(frozen=True)
class LayerSpec:
    """Residual branches that follow each other or, if `parallel`, all read the x that the layer was given."""

    branches: list[BranchSpec]
    parallel: bool = False
    scale: Tensor | None = None  # [1]: of the residual, after the branches
    inputs: range = range(0)  # its columns of what layers get beside the residual
    adds_inputs: bool = False  # to the residual, at its end

    def __post_init__(self) -> None:
        if any(isinstance(branch.mixer, SelfAttentionSpec | RecurrentSpec) for branch in self.branches[1:]):
            raise ValueError("only a layer's first branch can be self-attention, or recurrent")
        if self.parallel and any(branch.normed_residual for branch in self.branches):
            raise ValueError("parallel branches can't each replace the residual")

    @property
    def attention(self) -> SelfAttentionSpec | None:
        return first if isinstance(first := self.branches[0].mixer, SelfAttentionSpec) else None

    @property
    def recurrent(self) -> RecurrentSpec | None:
        return first if isinstance(first := self.branches[0].mixer, RecurrentSpec) else None


@dataclass(frozen=True)
class TransformerSpec:
    """Layers and a final norm. Layers may differ in all but the shape of their recurrent states."""

    layers: list[LayerSpec]
    norm: NormSpec | None
    input_width: int = 0  # of what layers get beside the residual

    def __post_init__(self) -> None:
        attentions, crosses = self.attentions, self.mixers(CrossAttentionSpec)
        if crosses and len({each.shape for each in attentions} | {each.shape for each in crosses}) > 1:
            raise ValueError("with cross-attention, all layers must have the same heads")
        if crosses and (len(attentions) < len(self.layers) or any(each.window for each in attentions)):
            raise ValueError("cross-attention needs self-attention without a window in every layer")

    @classmethod
    def post_norm(cls, first: NormSpec | None, layers: list[LayerSpec]) -> Self:
        """A transformer of the embeddings' norm and branches with their norms after them: x = norm(x + mixer(x)).

        Every norm is handed on to the next branch.
        """
        norms = iter([first, *(branch.norm for layer in layers for branch in layer.branches)])
        shifted = [
            LayerSpec([replace(branch, norm=next(norms), normed_residual=True) for branch in layer.branches])
            for layer in layers
        ]
        return cls(shifted, next(norms))

    @property
    def attentions(self) -> list[SelfAttentionSpec]:
        return [layer.attention for layer in self.layers if layer.attention]

    @property
    def read_shares(self) -> dict[Matrix, float]:
        """The share of the tokens that read each expert's matrices."""
        return {matrix: moe.top_k / len(moe.experts.ups) for moe in self.moes for matrix in moe.routed}

    @property
    def is_sparse(self) -> bool:
        return any(attention.selected for attention in self.attentions)

    @property
    def indexers(self) -> list[IndexerSpec]:
        return [attention.indexer for attention in self.attentions if attention.indexer]

    @property
    def replicated(self) -> list[Matrix]:
        """The matrices that every rank holds whole."""
        routers = [matrix for moe in self.moes for matrix in moe.replicated]
        return routers + [matrix for indexer in self.indexers for matrix in indexer.replicated]

    @property
    def width(self) -> int:
        return self.layers[0].branches[0].mixer.matrices()[0].inputs

    @property
    def moes(self) -> list[MoESpec]:
        return [*self.mixers(MoESpec), *(both.moe for both in self.mixers(MlpAndMoESpec))]

    @property
    def joined_layers(self) -> int:
        """How many of the last layers can't be parted, since some read the keys and values of others."""
        read = [each.kv_layer for each in self.attentions if each.kv_layer is not None]
        return len(self.layers) - min(read, default=len(self.layers) - 1)

    def inputs_from(self, layer: int) -> slice:
        """The columns of their inputs that this layer and the later ones read."""
        return slice(
            min((each.inputs.start for each in self.layers[layer:] if each.inputs), default=self.input_width), None
        )

    def mixers(self, kind: type[M]) -> list[M]:
        return [branch.mixer for layer in self.layers for branch in layer.branches if isinstance(branch.mixer, kind)]

    def matrices(self) -> list[Matrix]:
        return [matrix for layer in self.layers for branch in layer.branches for matrix in branch.mixer.matrices()]

    def adaptable(self) -> list[Matrix]:
        return [matrix for layer in self.layers for branch in layer.branches for matrix in branch.mixer.adaptable()]

    def cut(self, layers: range) -> Self:
        """These layers, with the final norm if they are the last."""
        norm = self.norm if layers.stop == len(self.layers) else None
        return replace(self, layers=self.layers[layers.start : layers.stop], norm=norm)

    def scaled(self, factor: float) -> Self:
        """The same, with its result multiplied. The final norm does that for nothing."""
        assert self.norm
        return replace(self, norm=replace(self.norm, scale=self.norm.scale * factor))


@dataclass(frozen=True, eq=False)
class InputEmbeddingSpec:
    """The way from tokens to the first residual: project_in(norm(scale * tokens[token])) + positions[position]."""

    tokens: Matrix
    positions: Matrix | Floats | None = None  # a learned table, or a computed one
    scale: float = 1.0
    norm: NormSpec | None = None
    project_in: Matrix | None = None

    def tables(self) -> list[Matrix]:
        return [table for table in (self.tokens, self.positions) if isinstance(table, Matrix)]


@dataclass(frozen=True, eq=False)
class AudioEmbeddingSpec:
    """The way from log-mel features to the first residual: gelu(second(gelu(first(features)))) + positions.

    Both are convolutions over three frames, and the second has a stride of two.
    """

    first: Matrix  # [width, 3 * mels], a frame after another
    second: Matrix  # [width, 3 * width]
    positions: Tensor  # [frames / 2, width]

    def tables(self) -> list[Matrix]:
        return [self.first, self.second]


@dataclass(frozen=True)
class MtpSpec:
    """A multi-token prediction head: transformer(projection([embedding_norm(token), state_norm(the state before)]))."""

    embedding_norm: NormSpec
    state_norm: NormSpec
    projection: Matrix
    transformer: TransformerSpec

    def matrices(self) -> list[Matrix]:
        return [self.projection, *self.transformer.matrices()]


@dataclass(frozen=True)
class DecoderSpec:
    embedding: InputEmbeddingSpec
    transformer: TransformerSpec
    lm_head: Matrix  # the same object as the embedding's tokens if they are tied
    max_context: int
    stretches_to: int = 0  # a longer context that its positions allow
    project_out: Matrix | None = None  # between the transformer and the LM head
    softcap: float | None = None  # of the logits
    per_layer: PerLayerEmbeddingSpec | None = None
    has_lm_head: bool = True  # otherwise `lm_head` is the embedding's table
    pools: bool = False
    mtp: MtpSpec | None = None  # no part of `matrices`, since it may be left unread

    def tables(self) -> list[Matrix]:
        return [*self.embedding.tables(), *([self.per_layer.table] if self.per_layer else [])]

    def matrices(self) -> list[Matrix]:
        """Every matrix, once."""
        body = [
            self.embedding.project_in,
            self.per_layer.projection if self.per_layer else None,
            *self.transformer.matrices(),
            self.project_out,
        ]
        return list(dict.fromkeys(filter(None, [*self.tables(), *body, self.lm_head])))


@dataclass(frozen=True)
class EncoderDecoderSpec:
    embedding: InputEmbeddingSpec | AudioEmbeddingSpec
    transformer: TransformerSpec
    decoder: DecoderSpec


@dataclass(frozen=True)
class EncoderSpec:
    embedding: InputEmbeddingSpec
    types: Matrix | None  # a table, added to the embeddings by token type
    transformer: TransformerSpec
    max_context: int
    padding_id: int | None = None  # if positions count on from this id and skip its tokens, as RoBERTa's do


@dataclass(frozen=True)
class ProjectorSpec:
    """A norm and one or two linear layers, from a tower's merged rows to the language model's width."""

    layers: list[tuple[Matrix, Activation]]
    norm: NormSpec | None = None


@dataclass(frozen=True, eq=False)
class VisionTowerSpec:
    """features = projector(transformer(norm(patches(pixels) + positions))[order]), each `merged` rows side by side.

    A tile is one square of `side` pixels or, if the tower has a rope, any grid of them. `positions` and `order` take
    its height and width in patches.
    """

    side: int
    patch: int
    patches: Matrix  # [width, 3 * frames * patch * patch]: an image fills each of a video's frames
    positions: Callable[[int, int], Floats]  # [rows, width]; a class token is a first row whose patch is all zeros
    rows: int  # of a square
    norm: NormSpec | None
    transformer: TransformerSpec
    order: Callable[[int, int], Ints]
    merged: int
    projector: ProjectorSpec
    placeholder: int
    deepstack: Mapping[int, ProjectorSpec] = field(
        default_factory=dict
    )  # for the decoder's first layers, by layer read

    @property
    def tokens(self) -> int:
        """The tokens that a square becomes."""
        return len(self.order(*[self.side // self.patch] * 2)) // self.merged

    @property
    def takes_any_size(self) -> bool:
        return self.transformer.attentions[0].rope is not None

    @property
    def projectors(self) -> list[ProjectorSpec]:
        return [self.projector, *self.deepstack.values()]

    def matrices(self) -> list[Matrix]:
        projected = (matrix for projector in self.projectors for matrix, _ in projector.layers)
        return [self.patches, *self.transformer.matrices(), *projected]
