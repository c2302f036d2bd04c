"""The operations that a forward pass is made of. A backend computes them on buffers of its own type, `B`.

Layers see only a `Buffer`, which they can measure and slice, so all arithmetic passes through the backend. An
operation's first argument is its result, and any argument may be some columns of a wider buffer.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Generic, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeVar

from tprank.batch import BLOCK_TOKENS, Batch, Draws, Floats, Indices, Ints
from tprank.kernels.interface import Activation, Router
from tprank.kernels.lora import LayerAdapters
from tprank.parallel.rounding import Rounding
from tprank.weights.matrix import Matrix


class HostArrays(Protocol):
    @property
    def arrays(self) -> Iterable[NDArray[Any]]: ...


Staged = NDArray[Any] | HostArrays
"""Inputs of a step that the host derives from its batch."""

S = TypeVar("S", bound=Staged)
T = TypeVar("T")


@dataclass(frozen=True)
class AttentionMetadata:
    """Where T rows lie in their S sequences and in one cache group. A sequence's rows are next to each other."""

    positions: Ints  # [T]
    reach: Ints  # [T]: the last position that a row sees
    sequences: Ints  # [T]: indices into `block_tables`, ascending
    slot_mapping: Ints  # [T]: where a row's key and value are stored
    block_tables: Ints  # [S, blocks], padded with zeros
    window: int = 0  # if there is one, the tables' entries for what lies further back from a row mean nothing
    first: int = 0  # no row sees an earlier position, unless that is its own; only the native backend has this

    @classmethod
    def causal(cls, positions: Ints, starts: Ints, block_tables: Ints, window: int = 0) -> Self:
        """Rows that each see themselves and what came before."""
        sequences = _owners(starts)
        slots = [
            block_tables.item(sequence, position // BLOCK_TOKENS) * BLOCK_TOKENS + position % BLOCK_TOKENS
            for sequence, position in zip(sequences, positions.tolist(), strict=True)
        ]
        return cls(positions, positions, np.array(sequences, np.int32), np.array(slots, np.int32), block_tables, window)

    @classmethod
    def bidirectional(cls, starts: Ints) -> Self:
        """Rows that each see all of their sequence, which is all here. They fill a cache's first blocks."""
        lengths = np.diff(starts)
        counts = -(-lengths // BLOCK_TOKENS)
        pages = np.arange(counts.max())
        firsts = counts.cumsum() - counts
        block_tables = np.where(pages < counts[:, None], firsts[:, None] + pages, 0).astype(np.int32)
        positions = np.arange(starts[-1], dtype=np.int32) - starts[_owners(starts)]
        return cls.causal(positions, starts, block_tables).seeing(block_tables, lengths)

    def seeing(self, block_tables: Ints, lengths: Ints) -> Self:
        """The same rows, which now see the first `lengths[sequence]` positions of `block_tables[sequence]`."""
        return replace(self, reach=lengths[self.sequences] - 1, block_tables=block_tables)

    def centred(self, window: int) -> Self:
        """The same rows, which now see no more than half a window ahead."""
        return replace(self, reach=np.minimum(self.reach, self.positions + window // 2))

    @property
    def arrays(self) -> tuple[Ints, ...]:
        return self.positions, self.reach, self.sequences, self.slot_mapping, self.block_tables

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Ints) -> Self:
        positions, reach, sequences, slots = (array[rows] for array in self.arrays[:-1])
        return type(self)(positions, reach, sequences, slots, self.block_tables, self.window, self.first)


def _owners(starts: Ints) -> list[int]:
    return [index for index, (start, stop) in enumerate(pairwise(starts.tolist())) for _ in range(start, stop)]


class Buffer(Protocol):
    """A matrix of activations, with a row a token. A slice shares its memory."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: slice | tuple[slice, slice], /) -> Self: ...

    def reshape(self, rows: int, columns: int, /) -> Self:
        """Another shape of a rank's own buffer with all its columns. The two share their memory."""


B = TypeVar("B", default=Buffer)

Projection = Callable[[B, B], None]
"""A layer that takes `out` and `x`."""


@dataclass(frozen=True)
class StateLayout:
    """What a slot of one rank's recurrent states holds, in float32."""

    layers: int
    inputs: tuple[int, int]  # a convolution's earlier ones: [taps - 1, channels]
    matrices: tuple[int, int, int] = (0, 0, 0)  # a scan's: [heads, key dim, value dim]

    @property
    def nbytes(self) -> int:
        return 4 * self.layers * (math.prod(self.inputs) + math.prod(self.matrices))


@dataclass(frozen=True)
class CacheLayout:
    """What a block of one rank's KV cache holds of each token, for layers whose heads are of one shape."""

    layers: int
    heads: int
    dim: int
    latent: bool = False  # a head has one vector, which is both key and value; its dim is whole panels
    readers: int = 1  # the most of the rank's query heads that read one head


class CacheLayouts(NamedTuple):
    """All that a model keeps between steps."""

    kv: tuple[CacheLayout, ...] = ()  # for each shape of heads. A block's number is the same in all
    state: StateLayout | None = None  # of recurrent layers


class StateMetadata(NamedTuple):
    """Which recurrent states T rows have, as `Kernels.convolve` describes it."""

    positions: Ints
    slots: Ints
    saves: Ints


class Filters(NamedTuple):
    """A causal convolution of each channel."""

    weights: Floats  # [taps, channels], the oldest first
    bias: Floats | None
    activation: Activation


class ScanParams(NamedTuple):
    """The fixed arguments of `Kernels.scan`, for a rank's heads."""

    constants: Floats
    group: int
    offset: int


@dataclass(frozen=True)
class AttentionParams(Generic[B]):
    """How one layer's queries on this rank attend to the cache."""

    group: int  # query head h reads KV head (h + offset) // group
    offset: int
    scale: float
    window: int = 0  # how many positions a row sees, back from its reach; 0 for all
    softcap: float = 0.0  # a score s becomes softcap * tanh(s / softcap); 0 for none
    bias: B | None = None  # [heads, columns], added after the cap
    origin: int | None = None  # key position p has column origin + p - the row's position; without an origin, column p
    sinks: B | None = None  # [1, heads]: the score of one more position, whose value is 0


class AttentionKind(NamedTuple):
    """What a compiled attention kernel is specialised on."""

    dim: int
    latent: bool = False
    is_capped: bool = False
    has_bias: bool = False
    is_relative: bool = False
    has_sinks: bool = False


class Linear(ABC, Generic[B]):
    rounding: Rounding = None  # what it does to x first

    def ungated(self, sums: B, x: B) -> None:
        """A gated layer's gate and up, a panel of each in turn. It needs a backend that `interleaves_gates`."""
        raise NotImplementedError

    @abstractmethod
    def __call__(self, out: B, x: B) -> None: ...

    @abstractmethod
    def look_up(self, out: B, ids: Ints, entries: slice) -> None:
        """out[t] = the weights of ids[t], if it is among the `entries` of an embedding that these outputs are."""


class CacheView(ABC, Generic[B]):
    """The KV cache as the rows of one forward pass see it. Slots that no row sees may hold anything, NaN too."""

    @abstractmethod
    def store(self, layer: int, qkv: B, rotation: B | None) -> None:
        """Turn the query and key heads of qkv [T, (query + key + value heads) * dim] in place, and keep the last two.

        There may be no query heads, and for a latent cache there are no value heads. A rotation narrower than a head
        turns the head's first dimensions.
        """

    @abstractmethod
    def rotate(self, queries: B, rotation: B) -> None:
        """Turn query heads as `store` does, for a layer that reads another's keys."""

    @abstractmethod
    def attend(self, layer: int, out: B, queries: B, params: AttentionParams[B]) -> None:
        """out [T, heads * dim] = the attention of each row over its sequence, up to its reach."""

    def select(self, layer: int, selection: B, queries: B, weights: B) -> None:
        """selection [T, k], which is precise, = each row's best positions, as in `Kernels.select_positions`."""
        raise NotImplementedError

    def attend_selected(self, layer: int, out: B, queries: B, params: AttentionParams[B], selection: B) -> None:
        """`attend` on a latent cache, in which each row sees what `select` chose. Of `params` only the scale counts."""
        raise NotImplementedError


class KVCache(ABC, Generic[B]):
    """Keys and values in blocks of BLOCK_TOKENS."""

    @abstractmethod
    def view(self, metadata: AttentionMetadata) -> CacheView[B]: ...

    @abstractmethod
    def copy_blocks(self, copies: Ints) -> None:
        """Copy (source, destination) blocks, in order."""

    def in_use(self, block_tables: Ints) -> AbstractContextManager[None]:
        """Around a step on these blocks. Between steps, a cache may prepare its memory for the next ones."""
        return nullcontext()


class StateView(ABC, Generic[B]):
    """The recurrent states as the rows of one forward pass see them. Each call moves a layer's on."""

    @abstractmethod
    def convolve(self, layer: int, out: B, x: B, filters: Filters) -> None:
        """`out` may be `x`."""

    @abstractmethod
    def scan(
        self, layer: int, out: B, queries: B, keys: B, values: B, steps: B, betas: B | None, params: ScanParams
    ) -> None: ...


class StateCache(ABC, Generic[B]):
    """Slots of recurrent states."""

    @abstractmethod
    def view(self, metadata: StateMetadata) -> StateView[B]: ...

    @abstractmethod
    def copy_slots(self, copies: Ints) -> None:
        """Copy (source, destination) slots, in order."""


@dataclass(frozen=True, eq=False)
class Caches(Generic[B]):
    """The memory for a model's `CacheLayouts`."""

    kv: Sequence[KVCache[B]]
    states: StateCache[B] | None = None


class Routing(ABC, Generic[B]):
    """The k experts that each of T rows visits."""

    weights: B  # [T, k]

    @property
    @abstractmethod
    def chosen(self) -> Ints:
        """[T * k]: each visit's expert, on the host."""


class Expert(NamedTuple):
    """What a rank has of one expert's linear layer."""

    matrices: Sequence[Matrix]  # one, or a gate and an up that share a format
    first: int = 0  # the column of their first output


class GroupedLinear(ABC, Generic[B]):
    """A linear layer for each expert."""

    rounding: Rounding = None  # what all of them do to x first

    @abstractmethod
    def __call__(self, out: B, x: B, routing: Routing[B]) -> None:
        """Row t * k + j of `out` is that of row t's jth visit. x has a row for each visit, or one for each k."""


class Backend(ABC, Generic[B]):
    panel: int  # outputs that cost a matmul no more than one does
    weight_bytes: int  # of the matrices that were loaded so far
    interleaves_gates = False  # whether it has `Linear.ungated`, and a `lora` that takes those sums

    @abstractmethod
    def empty(self, rows: int, columns: int, *, precise: bool = False) -> B:
        """A new buffer. A `precise` one is float32, whatever the type of the activations."""

    @abstractmethod
    def upload(self, values: Floats, *, precise: bool = False) -> B: ...

    @abstractmethod
    def download(self, x: B) -> Floats:
        """The values on the host. They may change with the buffer."""

    def synchronise(self) -> None:
        """Wait until all operations so far are done."""

    @abstractmethod
    def copy(self, out: B, x: B) -> None: ...

    @abstractmethod
    def add(self, out: B, x: B, y: B) -> None: ...

    @abstractmethod
    def multiply(self, out: B, x: B, factor: float) -> None: ...

    @abstractmethod
    def gate(self, out: B, x: B, gates: B, activation: Activation = Activation.IDENTITY) -> None:
        """out = x * activation(gates). `out` may be either."""

    @abstractmethod
    def divide(self, out: B, x: B, row: B) -> None:
        """Each row of x by the one `row`."""

    @abstractmethod
    def take_rows(self, out: B, x: B, rows: Indices) -> None:
        """out = x[rows]. If the rows ascend, `out` may be the first rows of `x`."""

    @abstractmethod
    def put_rows(self, out: B, x: B, rows: Indices) -> None:
        """out[rows] = x"""

    @abstractmethod
    def linear(
        self, matrices: Sequence[Matrix], activation: Activation = Activation.IDENTITY, *, gated: bool = False
    ) -> Linear[B]:
        """Load matrices that share a format: out = activation of their outputs, side by side. There may be none.

        If `gated` they are a gate and an up, and the result is activation(gate(x)) * up(x).
        """

    @abstractmethod
    def grouped_linear(
        self, experts: Sequence[Expert], activation: Activation = Activation.IDENTITY, limit: float = 0.0
    ) -> GroupedLinear[B]:
        """Load experts, whose columns may differ only if the backend has panels. See `ExpertRouting` for `limit`."""

    @abstractmethod
    def linear_by_head(self, heads: Sequence[Matrix]) -> Projection[B]:
        """Load a matrix for each of one or more heads. Row t * len(heads) + h of x and of `out` is head h's."""

    @abstractmethod
    def lora(self, adapters: LayerAdapters, widths: Sequence[int], rounds: bool) -> Callable[..., None]:
        """Load a layer's LoRA adapters, for a function of `out`, x and each row's adapter, as `Kernels.add_lora`.

        Beside a matmul that `rounds` its input, the factors may be held in bfloat16, whose error is no larger.
        """

    @abstractmethod
    def router(self, router: Router, k: int) -> Callable[[B], Routing[B]]:
        """A router, from logits [T, experts] to each row's k experts."""

    @abstractmethod
    def assign(self, chosen: B, weights: B, experts: int) -> Routing[B]:
        """The routing of each row's given experts [T, k] and weights, where a model routes by rules of its own."""

    @abstractmethod
    def weighted_sum(self, out: B, x: B, weights: B, y: B | None = None) -> None:
        """out = y + each row's k rows of x [T * k, columns] times its weights [T, k]. `out` may be either."""

    @abstractmethod
    def norm(self, weight: Floats, bias: Floats | None, epsilon: float, centered: bool) -> Projection[B]:
        """RMS norm, or layer norm if `centered`, of each run of len(weight) columns. `out` may be `x`."""

    @abstractmethod
    def rotation(self, positions: Ints, frequencies: Floats, scale: float, axes: Ints | None = None) -> B:
        """What `CacheView.store` turns rows by: at positions [T], or [axes, T] if each frequency has its axis."""

    @abstractmethod
    def sample(self, out: B, logits: B, draws: Draws) -> None:
        """out [1, D] = the token of each draw, or -1 if its row of logits is not finite. Both buffers are precise."""

    def run_step(self, key: Hashable, batch: Batch, step: Callable[[Batch], T]) -> T:
        """`step(batch)`, or a replay of an earlier call that had this key and a batch of the same shapes.

        So `step` must make the same operations for all such batches, and `stage` whatever it derives from their values.
        """
        return step(batch)

    def stage(self, make: Callable[[], S]) -> S:
        """`make()`. Before a replay it is called again, and the new values are written into this result."""
        return make()

    def run_texts(self, starts: Ints, forward: Callable[[], T]) -> T:
        """`forward()`, in which no row depends on another text's. Text i owns the rows starts[i]:starts[i + 1].

        Its operations may be put off until it returns, or be asked for twice.
        """
        return forward()

    @property
    def replay_seconds(self) -> float:
        """The time that replays have taken so far, with their barriers."""
        return 0.0

    def graph_rows(self, rows: int) -> int | None:
        """The rows to which a step's layers are padded for `run_graph`, or None for no graph.

        Spare rows may hold anything.
        """
        return None

    def run_graph(
        self, key: Hashable, views: Sequence[CacheView[B]], rotations: Sequence[B], run: Callable[[], None]
    ) -> None:
        """Call `run`, or launch the CUDA graph of an earlier call.

        Calls with one key must make the same operations on the same buffers, but for these views and rotations.
        """
        run()

    @abstractmethod
    def cache_bytes(self, layout: CacheLayout, dtype: str) -> int:
        """The size of one token in a block."""

    @abstractmethod
    def cache(self, layout: CacheLayout, blocks: int, dtype: str | None = None) -> KVCache[B]:
        """A new KV cache, by default in the type of the activations."""

    @abstractmethod
    def states(self, layout: StateLayout, slots: int) -> StateCache[B]: ...
