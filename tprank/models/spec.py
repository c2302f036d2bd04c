"""A decoder-only model as a family declares it: whole tensors and constants, with no word about ranks."""

from dataclasses import dataclass

from tprank.batch import Floats
from tprank.layers.attention import AttentionSpec
from tprank.layers.mlp import MlpSpec
from tprank.layers.norm import NormSpec
from tprank.weights.matrix import Matrix


@dataclass(frozen=True)
class Rope:
    frequencies: Floats  # [head_dim / 2], in radians a position
    scale: float  # of the cosines and sines
    max_context: int  # beyond it the frequencies would change, or the model ends


@dataclass(frozen=True)
class BlockSpec:
    attention_norm: NormSpec
    attention: AttentionSpec
    mlp_norm: NormSpec
    mlp: MlpSpec


@dataclass(frozen=True)
class DecoderSpec:
    """Blocks may differ in their constants, but not in their shapes."""

    embedding: Matrix
    positions: Rope | Matrix  # rotary, or a learned table
    blocks: list[BlockSpec]
    norm: NormSpec
    head: Matrix  # the same object as `embedding` if they are tied

    @property
    def max_context(self) -> int:
        return self.positions.max_context if isinstance(self.positions, Rope) else self.positions.outputs

    @property
    def streamed_share(self) -> float:
        """The share of the weights that a step reads. Of a table that is only looked up, it reads next to nothing."""
        sizes = {matrix: matrix.outputs * matrix.inputs for matrix in self.matrices()}
        tables = [matrix for matrix in sizes if matrix in (self.embedding, self.positions) and matrix is not self.head]
        return 1 - sum(sizes[matrix] for matrix in tables) / sum(sizes.values())

    def matrices(self) -> list[Matrix]:
        """Every matrix, once."""
        found = [self.embedding, self.head, self.positions]
        for block in self.blocks:
            attention, mlp = block.attention, block.mlp
            found += [attention.query, attention.key, attention.value, attention.output, mlp.up, mlp.down]
            found += [mlp.gate] if mlp.gate else []
        return list(dict.fromkeys(matrix for matrix in found if isinstance(matrix, Matrix)))
