"""What the worker needs to know of any model: before it is loaded, and after."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from tprank.backends.interface import AttentionKind, Buffer, CacheLayouts, Caches
from tprank.batch import Batch, Capacity
from tprank.layers.context import BufferRows, ParallelContext
from tprank.layers.lora import LoraSet
from tprank.models.spec import MtpSpec
from tprank.parallel.partition import HeadShare
from tprank.weights.matrix import Matrix


class Model(Protocol):
    share: HeadShare
    cache_layouts: CacheLayouts

    def forward(self, batch: Batch, caches: Caches) -> Buffer:
        """A row for each of `batch.logit_rows`: whole on rank 0 only, and valid until the next call."""


class FirstStage(Protocol):
    def head(self, x: Buffer) -> Buffer:
        """The logits of the rows that the last stage gave: whole on rank 0 only, and valid until the next call."""


class Staging(NamedTuple):
    """How a model is cut into pipeline stages."""

    layers: int
    head: float  # the weights of its LM head, over those that a token reads of a layer
    joined: int  # how many of the last layers must be in one stage, since they share keys and values
    width: int  # the most columns that a stage hands on
    cut: "Callable[[range], Blueprint]"  # the stage with these layers


@dataclass(frozen=True)
class Blueprint:
    """A model whose tensors were found and checked, but not read."""

    kind: Literal["decoder", "encoder-decoder", "encoder"]
    vocab_size: int
    max_context: int
    layers: int  # how often building calls `ParallelContext.on_layer`
    matrices: list[Matrix]  # every one, once
    buffers: Callable[[Capacity], BufferRows]  # the gathered ones
    build: Callable[[ParallelContext], Model]
    path: Literal["native", "adapter"] = "native"  # `info()["path"]` calls the transformers backend "adapter"
    stretches_to: int = 0  # a longer context than `max_context`, which --max-context may ask for
    outgrows_float16: bool = False  # its activations are known to pass 65,504
    fit: Callable[[Capacity], Capacity] = lambda capacity: capacity  # from a decoder's capacity to this model's
    read_shares: Mapping[Matrix, float] = field(default_factory=dict)  # of those that a token's step doesn't read whole
    replicated: frozenset[Matrix] = frozenset()  # those that every rank holds whole
    other_weights: int = 0  # how many more weights every rank holds, outside matrices; norms may be left out
    staging: Staging | None = None
    attentions: frozenset[AttentionKind] = frozenset()  # of a native decoder
    is_sparse: bool = False  # its attention sees the positions that an indexer selects
    mtp: MtpSpec | None = None  # its multi-token prediction head, which `runtime.mtp.with_head` adds to it
    has_lm_head: bool = True  # its logits begin each row of its output
    pools: bool = False  # it embeds or classifies, from the final states that end each row of its output
    pooling_refusal: str = ""  # why it doesn't, though its files ask for that
    adaptable: Sequence[Matrix] = ()  # those to which LoRA adapters can be applied at run time
    lm_head: Matrix | None = None  # if it is adaptable too
    lora: LoraSet = field(default_factory=LoraSet)

    @property
    def context_limit(self) -> int:
        return max(self.max_context, self.stretches_to)

    @property
    def streamed_share(self) -> float:
        """The share of the weights that a step reads."""
        return weights_read(self.matrices, self.read_shares) / sum(map(_size, self.matrices))

    @property
    def sharded_share(self) -> float:
        """The share of the weights that is split among the ranks."""
        total = sum(map(_size, self.matrices))
        return (total - sum(map(_size, self.replicated))) / (total + self.other_weights)


def weights_read(matrices: list[Matrix], read_shares: Mapping[Matrix, float]) -> float:
    return sum(_size(matrix) * read_shares.get(matrix, 1) for matrix in matrices)


def _size(matrix: Matrix) -> int:
    return matrix.outputs * matrix.inputs
