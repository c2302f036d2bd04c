"""All that layers ask of the place where they compute."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from tprank.backends.attention_metadata import AttentionMetadata
from tprank.batch import Floats, Ints
from tprank.kernels.interface import Activation
from tprank.weights.matrix import Matrix

Array = Any
"""A backend's own array. Layers only slice it, index it by arrays from `put`, assign, add and multiply."""

Places = Any
"""A backend's own form of `AttentionMetadata`."""

Routing = Any
"""Which experts each row visits, and with what weight, in a backend's own form."""

Projection = Callable[[Array, Array], None]
"""Takes `out` and `x`. Either may be some columns of a wider array."""


@dataclass(frozen=True)
class CacheLayout:
    """What one rank keeps of each token."""

    layers: int
    heads: int
    dim: int


@dataclass(frozen=True)
class AttentionParams:
    """How a layer's queries on this rank look at the cache."""

    group: int  # query head h reads KV head (h + offset) // group
    offset: int
    scale: float
    window: int = 0  # how many positions a row sees, back from its reach; 0 for all
    softcap: float = 0.0  # a score s becomes softcap * tanh(s / softcap); 0 for none
    bias: Array | None = None  # [heads, places], added after the cap
    origin: int | None = None  # key position p has place origin + p - the row's position; without an origin, place p


class Linear(Protocol):
    def __call__(self, out: Array, x: Array) -> None: ...

    def rows(self, outputs: Ints) -> Array:
        """A new array of these outputs' weights, [outputs, inputs]: an embedding's lookup."""


class Cache(Protocol):
    """Keys and values in blocks of BLOCK_TOKENS. Slots that no row sees may hold anything, NaN too."""

    def store(self, layer: int, qkv: Array, rotation: Array | None, places: Places) -> None:
        """Turn the query and key heads of qkv [T, (query + key + value heads) * dim] in place, and keep the last two.

        There may be no query heads. A rotation narrower than a head turns the head's first dimensions.
        """

    def attend(self, layer: int, out: Array, queries: Array, places: Places, params: AttentionParams) -> None:
        """out [T, heads * dim] = the attention of each row over its sequence, up to its reach."""

    def copy_blocks(self, copies: Ints) -> None:
        """Copy (source, destination) blocks, in order."""


class Experts(Protocol):
    """This rank's columns of every expert. A row visits k of them, and has a row of `hidden` for each."""

    def route(self, scores: Array, k: int, normalise: bool) -> Routing:
        """The k best of scores [T, experts]. Their weights are the softmax of all, or if `normalise` of the k."""

    def assign(self, chosen: Array, weights: Array) -> Routing:
        """From each row's experts [T, k] and their weights, where a model routes by rules of its own."""

    def expand(self, hidden: Array, x: Array, routing: Routing) -> None:
        """hidden [T * k, columns] = activation(gate(x)) * up(x), in an order that is the same on every rank."""

    def contract(self, out: Array, hidden: Array, routing: Routing) -> None:
        """out [T, columns] += the weighted sum of down(hidden)."""


class Backend(Protocol):
    device: torch.device

    @property
    def weight_bytes(self) -> int:
        """Of the matrices that were loaded so far."""

    def empty(self, rows: int, columns: int) -> Array:
        """Room for activations."""

    def put(self, values: NDArray[np.float32] | NDArray[np.integer[Any]]) -> Array:
        """Floats to compute with, or integers to index by."""

    def fetch(self, array: Array) -> Floats:
        """The values on the host. They may change with the array."""

    def adopt(self, tensor: torch.Tensor) -> Array:
        """A tensor on `device` as an array, which may share its memory. `torch.as_tensor` goes the other way."""

    def linear(
        self,
        matrices: Sequence[Matrix],
        activation: Activation = Activation.IDENTITY,
        *,
        gated: bool = False,
        accumulate: bool = False,
    ) -> Linear:
        """Load matrices that share a form: out (+)= activation of their outputs, side by side. There may be none.

        If `gated` they are a gate and an up, and the result is activation(gate(x)) * up(x).
        """

    def experts(
        self, gates: Sequence[Matrix], ups: Sequence[Matrix], downs: Sequence[Matrix], activation: Activation
    ) -> Experts:
        """Load a mixture. Each expert's gate and up share a form."""

    def norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> Projection:
        """RMS norm, or layer norm if `centered`, of each run of len(weight) columns. `out` may be `x`."""

    def rotation(self, positions: Ints, frequencies: Floats, scale: float) -> Array:
        """What `Cache.store` turns rows at these positions by."""

    def locate(self, rows: AttentionMetadata) -> Places:
        """Called once a step, for all layers."""

    def cache_bytes(self, layout: CacheLayout, dtype: str) -> int:
        """Of one token."""

    def cache(self, layout: CacheLayout, blocks: int, dtype: str | None = None) -> Cache:
        """By default in the type of the activations."""
