"""A model of a step's time: the slowest rank's matmuls and attention, plus gathers, plus Python."""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np

from tprank.kernels.interface import GROUP
from tprank.weights.formats.registry import FORMATS

PROBE_ROWS = (1, 16, 256)

BYTES_A_WEIGHT = {name: form.nbytes(1, GROUP) / GROUP for name, form in FORMATS.items()}

_PYTHON_A_STEP, _PYTHON_A_LAYER = 400e-6, 40e-6  # seconds
_ATTENTION_EFFICIENCY = 0.5  # of the float matmul's rate
_CONTEXT = 128
_RANK_BYTES = 500e6  # torch, transformers and buffers
_LEAST_CACHE_TOKENS = 2048


@dataclass(frozen=True)
class Shape:
    """The sizes of a dense decoder."""

    weights: str
    layers: int
    width: int
    hidden: int  # of the MLP
    kv_width: int
    body: int  # weights in the layers
    head: int  # weights in the LM head
    tables: int  # weights that are only looked up
    table_weights: str  # the format of the head and the tables

    @property
    def _table_bytes(self) -> float:
        return BYTES_A_WEIGHT[self.table_weights]

    @property
    def weight_bytes(self) -> float:
        return self.body * BYTES_A_WEIGHT[self.weights] + (self.head + self.tables) * self._table_bytes

    @property
    def memory(self) -> float:
        """Bytes of weights and of a small KV cache."""
        return self.weight_bytes + _LEAST_CACHE_TOKENS * self.layers * 2 * self.kv_width * 2

    def head_cost(self, rows: int) -> float:
        """The head as so many of the layers' weights. Alone, a row pays for its bytes; together, for arithmetic."""
        return self.head * (self._table_bytes / BYTES_A_WEIGHT[self.weights] if rows == 1 else 1)


@dataclass(frozen=True)
class Slot:
    """One rank's share of a host, as measured while all of its host's slots were at work."""

    host: str
    cores: int
    host_memory: float
    seconds_a_weight: tuple[float, ...]  # for a matmul of each of PROBE_ROWS rows
    seconds_a_float_product: float


@dataclass(frozen=True)
class Interconnect:
    """A gather among `ranks` ranks."""

    latency: float
    bytes_a_second: float
    ranks: int = 2

    def seconds(self, size: float, ranks: int) -> float:
        stages = math.ceil(math.log2(ranks)) / math.ceil(math.log2(self.ranks))
        return self.latency * stages + size * (ranks - 1) / ranks / self.bytes_a_second


@dataclass(frozen=True)
class Cluster:
    slots: list[Slot]
    within_host: Interconnect | None
    across_hosts: Interconnect | None


@dataclass(frozen=True)
class Layout:
    """Replicas on consecutive slots, as `serve` places them."""

    shape: Shape
    cluster: Cluster
    ranks: int
    replicas: int = 1

    @property
    def fits(self) -> bool:
        used = Counter(slot.host for slot in self.cluster.slots[: self.ranks * self.replicas])
        need = self.shape.memory / self.ranks + _RANK_BYTES
        return all(used[slot.host] * need <= slot.host_memory for slot in self.cluster.slots)

    def step_seconds(self, rows: int, logit_rows: int, replica: int = 0) -> float:
        shape, ranks = self.shape, self.ranks
        slots = self.cluster.slots[replica * ranks : (replica + 1) * ranks]

        def compute(slot: Slot) -> float:
            body, head = np.interp([rows, logit_rows], PROBE_ROWS, slot.seconds_a_weight)
            attention = rows * shape.layers * 2 * shape.width * _CONTEXT / _ATTENTION_EFFICIENCY
            total = shape.body * body + shape.head_cost(logit_rows) * head + attention * slot.seconds_a_float_product
            return float(total) / ranks

        link = self.cluster.within_host if len({slot.host for slot in slots}) == 1 else self.cluster.across_hosts
        gathers = 0.0
        if link and ranks > 1:
            gathers = sum(link.seconds(4 * rows * columns, ranks) for columns in (*[shape.width] * 3, shape.hidden))
        return max(map(compute, slots)) + shape.layers * (gathers + _PYTHON_A_LAYER) + _PYTHON_A_STEP

    def decode_speed(self, streams: int = 1) -> float:
        """New tokens a second, over all streams."""
        busy = min(streams, self.replicas)
        rows = min(round(streams / busy), PROBE_ROWS[-1])
        return sum(rows / self.step_seconds(rows, rows, replica) for replica in range(busy))

    def prefill_speed(self) -> float:
        return PROBE_ROWS[-1] / self.step_seconds(PROBE_ROWS[-1], 1)


def for_latency(shape: Shape, cluster: Cluster) -> Layout | None:
    """The fastest layout for one stream: a single replica, on as many whole hosts as pay."""
    slots = cluster.slots
    counts = [end for end in range(1, len(slots) + 1) if end == len(slots) or slots[end].host != slots[end - 1].host]
    layouts = [Layout(shape, cluster, ranks) for ranks in counts]
    return max((layout for layout in layouts if layout.fits), key=Layout.decode_speed, default=None)


def for_throughput(shape: Shape, cluster: Cluster, streams: int) -> Layout | None:
    total = len(cluster.slots)
    layouts = [Layout(shape, cluster, ranks, total // ranks) for ranks in range(total, 0, -1)]
    return max((layout for layout in layouts if layout.fits), key=lambda one: one.decode_speed(streams), default=None)
