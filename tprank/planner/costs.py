"""A model of a step's time: in each stage, the slowest rank's matmuls and attention, plus gathers, plus Python."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from tprank.engine.scheduler import prompt_tokens_a_step
from tprank.kernels.interface import STORAGE
from tprank.parallel import rounding, topology
from tprank.parallel.topology import Stage
from tprank.weights.formats.registry import FORMATS, TYPICAL

PROBE_ROWS = (1, 16, 256)

LONG_PROMPT, TEXT_TOKENS = 1024, 64
"""The tokens of the prompt that is planned for, and of each of an encoder's texts."""

_WHOLE_BLOCKS = 256  # inputs that fill the blocks of every format
BYTES_A_WEIGHT = {name: form.packed_bytes(1, _WHOLE_BLOCKS) / _WHOLE_BLOCKS for name, form in TYPICAL.items()}

# Seconds. A step on one host is replayed in C.
_PYTHON_A_STEP, _PYTHON_A_STREAM, _PYTHON_A_LAYER = 600e-6, 100e-6, 40e-6
_ROUNDING_A_VALUE = 3e-9
_ATTENTION_EFFICIENCY = 0.7  # of the float matmul's rate
_CONTEXT = 128
_RANK_BYTES = 150e6  # libraries and buffers; rank 0 has more of them, and the others fewer
_LEAST_CACHE_TOKENS = 2048
_WORTH_IT = 1.02  # what a layout must gain over a simpler one


@dataclass(frozen=True)
class Shape:
    """The sizes of a decoder, or of an encoder, which has no head."""

    weights: str
    layers: int
    width: int
    hidden: int  # the MLP's activations, of all the experts that a token visits
    kv_width: int
    body: int  # weights in the layers
    head: int  # weights in the LM head
    tables: int  # weights that are only looked up
    table_weights: str  # the format of the head and the tables
    expert_weights: int = 0  # among those of the body
    experts: int = 1
    top_k: int = 1
    unconverted: int = 0  # weights of the body, but not of experts, that a quantised checkpoint keeps like its tables
    latent_width: int = 0  # of all heads' queries, if they attend to a latent
    size_factor: float = 1.0  # the weights' bytes over those of these formats, if they only stand in for a file's own
    selected: int = 0  # the most positions that a token attends to, if attention is sparse
    indexers: int = 0  # the layers that select those for themselves
    index_width: int = 0  # of all of an indexer's queries
    mtp: int = 0  # weights of a multi-token prediction head, which the first stage holds and its steps don't read

    @property
    def is_encoder(self) -> bool:
        return not self.head

    @property
    def body_bytes(self) -> float:
        count = self.body - self.unconverted + self.cost_of(self.unconverted, 1)
        return count * BYTES_A_WEIGHT[self.weights] * self.size_factor

    @property
    def weight_bytes(self) -> float:
        ends = (self.head + self.tables) * BYTES_A_WEIGHT[self.table_weights] + self.mtp * BYTES_A_WEIGHT[self.weights]
        return self.body_bytes + ends * self.size_factor

    @property
    def memory(self) -> float:
        """Bytes of weights and of a small KV cache."""
        of_mtp = 2 * self.kv_width + self.width if self.mtp else 0  # its own layer's, and the final states
        return self.weight_bytes + _LEAST_CACHE_TOKENS * (self.layers * 2 * self.kv_width + of_mtp) * 2

    def cost_of(self, count: int, rows: float) -> float:
        """Weights like the head's as so many of the layers'. Alone, a row pays for bytes; together, for arithmetic."""
        return count * (BYTES_A_WEIGHT[self.table_weights] / BYTES_A_WEIGHT[self.weights] if rows <= 1 else 1)

    @property
    def head_in_layers(self) -> float:
        return self.head * self.layers / (self.body - self.expert_weights * (1 - self.top_k / self.experts))

    def experts_visited(self, rows: float) -> float:
        """The experts that a step visits in one layer, if the router has no favourites."""
        return float(self.experts * (1 - (1 - self.top_k / self.experts) ** rows))


@dataclass(frozen=True)
class Slot:
    """One rank's share of a host, as measured while all of its host's slots were at work."""

    host: str
    cores: int
    host_memory: float
    seconds_a_weight: tuple[float, ...]  # for a matmul of each of PROBE_ROWS rows
    seconds_a_float_product: float

    def matmul_seconds(self, weights: float, rows: float) -> float:
        beyond = max(1.0, rows / PROBE_ROWS[-1])
        return weights * float(np.interp(rows, PROBE_ROWS, self.seconds_a_weight)) * beyond

    def attention_seconds(self, products: float) -> float:
        return products / _ATTENTION_EFFICIENCY * self.seconds_a_float_product


@dataclass(frozen=True)
class Interconnect:
    """A gather among `ranks` ranks: between hosts, one of each."""

    latency: float
    bytes_a_second: float
    ranks: int = 2

    def gather_seconds(self, size: float, ranks: int) -> float:
        rounds = math.ceil(math.log2(ranks)) / math.ceil(math.log2(self.ranks))
        return self.latency * rounds + size * (ranks - 1) / ranks / self.bytes_a_second

    def send_seconds(self, size: float) -> float:
        return self.gather_seconds(0, 2) + size / self.bytes_a_second


@dataclass(frozen=True)
class Cluster:
    slots: list[Slot]
    within_host: Interconnect | None
    across_hosts: Interconnect | None


@dataclass(frozen=True)
class Replica:
    """One copy of the model, dealt to its slots as `serve` would deal it."""

    shape: Shape
    cluster: Cluster  # of its own slots
    stages: list[Stage]

    def memory_needs(self) -> Iterator[tuple[str, float]]:
        """Each rank's host and bytes."""
        shape = self.shape
        ends = shape.weight_bytes - shape.body_bytes
        for stage in self.stages:
            held = (shape.memory - ends) * len(stage.layers) / shape.layers + (0 if stage.layers.start else ends)
            for rank, share in zip(stage.ranks, stage.shares, strict=True):
                yield self.cluster.slots[rank].host, share * held + _RANK_BYTES

    def times(self, rows: float, logit_rows: float, context: float) -> list[float]:
        """A step's seconds in each stage and on each link between two. The stages come first."""
        seconds = [self._layers_seconds(stage, rows, context) for stage in self.stages]
        seconds[0] += self._head_seconds(logit_rows)
        hosts = [self.cluster.slots[stage.ranks[0]].host for stage in self.stages]
        for index, (here, there) in enumerate(pairwise([*hosts, hosts[0]])):
            if here != there and (link := self.cluster.across_hosts):
                sent = logit_rows if index == len(hosts) - 1 else rows
                seconds.append(link.send_seconds(4 * self.shape.width * sent))
        return seconds

    def _slowest(self, stage: Stage, seconds: Callable[[Slot], float]) -> float:
        pairs = zip(stage.ranks, stage.shares, strict=True)
        return max(share * seconds(self.cluster.slots[rank]) for rank, share in pairs)

    def _hosts(self, stage: Stage) -> int:
        return len({self.cluster.slots[rank].host for rank in stage.ranks})

    def _layers_seconds(self, stage: Stage, rows: float, context: float) -> float:
        shape, visited = self.shape, self.shape.experts_visited(rows)

        def compute(slot: Slot) -> float:
            plain = shape.cost_of(shape.unconverted, rows) - shape.unconverted
            dense = slot.matmul_seconds(shape.body - shape.expert_weights + plain, rows)
            experts = slot.matmul_seconds(shape.expert_weights * visited / shape.experts, rows * shape.top_k / visited)
            products = rows * 2 * (shape.latent_width or shape.width) * min(context, shape.selected or context)
            return (dense + experts) / shape.layers + slot.attention_seconds(products)

        python = _PYTHON_A_LAYER if self._hosts(stage) > 1 else 0.0
        gathers = (3 if shape.latent_width else 2) * self._gather_seconds(stage, rows, shape.width)
        gathers += sum(self._gather_seconds(stage, rows, size, rounded=True) for size in (shape.width, shape.hidden))
        indexing = self._indexer_seconds(stage, rows, context) * shape.indexers / shape.layers if shape.indexers else 0
        return len(stage.layers) * (self._slowest(stage, compute) + indexing + gathers + python) + _PYTHON_A_STEP

    def _indexer_seconds(self, stage: Stage, rows: float, context: float) -> float:
        """Its queries are gathered. Then every rank scores all positions, unless all are selected anyway."""
        products = rows * self.shape.index_width * context if context > self.shape.selected else 0
        scoring = max(self.cluster.slots[rank].attention_seconds(products) for rank in stage.ranks)
        return self._gather_seconds(stage, rows, self.shape.index_width) + scoring

    def _head_seconds(self, rows: float) -> float:
        shape, first = self.shape, self.stages[0]
        if shape.is_encoder or not rows:
            return 0.0
        matmul = self._slowest(first, lambda slot: slot.matmul_seconds(shape.cost_of(shape.head, rows), rows))
        return matmul + self._gather_seconds(first, rows, shape.head // shape.width) + rows * _PYTHON_A_STREAM

    def _gather_seconds(self, stage: Stage, rows: float, columns: int, *, rounded: bool = False) -> float:
        hosts, size = self._hosts(stage), 4 * rows * columns
        within, across = self.cluster.within_host, self.cluster.across_hosts
        seconds = within.gather_seconds(size, len(stage.ranks)) if within and len(stage.ranks) > hosts else 0.0
        if hosts == 1 or across is None:
            return seconds
        if rounded and self.shape.weights not in (*STORAGE, "fp8") and size >= rounding.ROUNDED_BYTES:
            seconds += rows * columns * _ROUNDING_A_VALUE
            size = rows * rounding.row_bytes(slice(0, columns), "rotated" if self.shape.weights in FORMATS else "int8")
        return seconds + across.gather_seconds(size, hosts)

    def decode_speed(self, streams: float) -> float:
        """The streams go round in a step for each stage, unless they are too few."""
        if self.shape.is_encoder:
            return streams * TEXT_TOKENS / sum(self.times(streams * TEXT_TOKENS, 0, TEXT_TOKENS))
        steps = min(streams, len(self.stages))
        rows = min(streams / steps, PROBE_ROWS[-1])
        seconds = self.times(rows, rows, _CONTEXT)
        return steps * rows / max(sum(seconds), steps * max(seconds))

    def prefill_speed(self, tokens: int) -> float:
        rows = min(tokens, prompt_tokens_a_step(tokens, PROBE_ROWS[-1], len(self.stages)))
        seconds = self.times(rows, 0, tokens / 2)
        return tokens / (sum(seconds) + (tokens / rows - 1) * max(seconds) + self._head_seconds(1))


@dataclass(frozen=True)
class Layout:
    """Replicas on consecutive slots, as `serve` places them."""

    shape: Shape
    cluster: Cluster
    ranks: int
    replicas: int = 1
    stages: int = 1
    balance: str = "even"  # as the option

    @cached_property
    def _replicas(self) -> list[Replica]:
        return [self._replica(self.cluster.slots[at * self.ranks :][: self.ranks]) for at in range(self.replicas)]

    def _replica(self, slots: list[Slot]) -> Replica:
        shape, hosts, speeds = self.shape, [slot.host for slot in slots], [1.0] * len(slots)
        if self.balance == "speed":
            measured = [1 / slot.seconds_a_weight[1] for slot in slots]
            memory = {slot.host: slot.host_memory for slot in slots}
            speeds = topology.by_speed(hosts, measured, memory, shape.weight_bytes)
        elif self.balance != "even":
            speeds = [float(share) for share in self.balance.split(",")]
        stages = topology.deal(hosts, speeds, self.stages, shape.layers, shape.head_in_layers)
        return Replica(shape, replace(self.cluster, slots=slots), stages)

    @property
    def options(self) -> list[str]:
        """The words of `tprank serve` that make it."""
        words = ["-n", str(self.ranks)]
        words += ["--replicas", str(self.replicas)] if self.replicas > 1 else []
        words += ["--stages", str(self.stages)] if self.stages > 1 else []
        return words + (["--balance", self.balance] if self.balance != "even" else [])

    @property
    def hosts(self) -> int:
        return len({slot.host for slot in self.cluster.slots[: self.ranks * self.replicas]})

    @property
    def shares(self) -> list[float]:
        """Each rank's share of the first replica's layers."""
        by_rank = {
            rank: share * len(stage.layers) / self.shape.layers
            for stage in self._replicas[0].stages
            for rank, share in zip(stage.ranks, stage.shares, strict=True)
        }
        return [by_rank[rank] for rank in range(self.ranks)]

    @property
    def fits(self) -> bool:
        needs: Counter[str] = Counter()
        for host, need in (pair for replica in self._replicas for pair in replica.memory_needs()):
            needs[host] += int(need)
        return all(needs[slot.host] <= slot.host_memory for slot in self.cluster.slots)

    def decode_speed(self, streams: int = 1) -> float:
        """New tokens a second, over all streams; of an encoder, the tokens of so many texts at once."""
        busy = self._replicas[:streams]
        return sum(replica.decode_speed(streams / len(busy)) for replica in busy)

    def prefill_speed(self, tokens: int = PROBE_ROWS[-1]) -> float:
        return self._replicas[0].prefill_speed(tokens)


def layouts(shape: Shape, cluster: Cluster, ranks: int, replicas: int) -> Iterator[Layout]:
    """The layouts of this size that fit, simplest first. A stage has whole hosts: within one, gathers are cheap."""
    hosts = len({slot.host for slot in cluster.slots[:ranks]})
    counts = [1] if shape.is_encoder else [count for count in range(1, hosts + 1) if not hosts % count]
    for stages in dict.fromkeys(min(count, shape.layers) for count in counts):
        for balance in ("even", "speed") if ranks > 1 else ("even",):
            if (layout := Layout(shape, cluster, ranks, replicas, stages, balance)).fits:
                yield layout


def hosts_needed(shape: Shape, cluster: Cluster) -> int | None:
    """How many hosts like the first would hold the model, if any number would."""
    first = cluster.slots[0]
    room = first.host_memory - _RANK_BYTES * sum(slot.host == first.host for slot in cluster.slots)
    return math.ceil(shape.memory / room) if room > 0 else None


def single_replicas(shape: Shape, cluster: Cluster) -> list[Layout]:
    """The layouts of one replica, on any number of whole hosts."""
    slots = cluster.slots
    counts = [end for end in range(1, len(slots) + 1) if end == len(slots) or slots[end].host != slots[end - 1].host]
    return [layout for ranks in counts for layout in layouts(shape, cluster, ranks, 1)]


def full_layouts(shape: Shape, cluster: Cluster) -> list[Layout]:
    """The layouts with as many replicas as there are slots for."""
    total = len(cluster.slots)
    return [layout for ranks in range(1, total + 1) for layout in layouts(shape, cluster, ranks, total // ranks)]


def for_latency(shape: Shape, cluster: Cluster) -> Layout | None:
    """The fastest layout for one stream."""
    return _fastest(single_replicas(shape, cluster), Layout.decode_speed)


def for_long_prompts(shape: Shape, cluster: Cluster) -> Layout | None:
    return _fastest(single_replicas(shape, cluster), lambda layout: layout.prefill_speed(LONG_PROMPT))


def for_throughput(shape: Shape, cluster: Cluster, streams: int) -> Layout | None:
    return _fastest(full_layouts(shape, cluster), lambda layout: layout.decode_speed(streams))


def _fastest(candidates: list[Layout], speed: Callable[[Layout], float]) -> Layout | None:
    speeds = list(map(speed, candidates))
    return next((one for one, own in zip(candidates, speeds, strict=True) if own * _WORTH_IT >= max(speeds)), None)
