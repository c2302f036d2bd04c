"""Recurrent states for the native kernels. A slot takes memory once it is written."""

import math
from dataclasses import dataclass

import numpy as np

from tprank.backends.interface import Filters, ScanParams, StateCache, StateLayout, StateMetadata, StateView
from tprank.batch import Floats, Ints
from tprank.kernels.interface import Kernels
from tprank.weights.memory import reserve


class NativeStates(StateCache[Floats]):
    def __init__(self, kernels: Kernels, layout: StateLayout, slots: int) -> None:
        self.kernels = kernels
        self.inputs, self.matrices = (
            reserve(4 * math.prod(shape), huge_pages=False).view(np.float32).reshape(shape)
            for shape in [(layout.layers, slots, *each) for each in (layout.inputs, layout.matrices)]
        )

    def view(self, metadata: StateMetadata) -> "NativeStateView":
        return NativeStateView(self, metadata)

    def copy_slots(self, copies: Ints) -> None:
        for source, destination in copies.tolist():
            for states in (self.inputs, self.matrices):
                for layer in states:  # NumPy would first copy a source whose span overlaps the destination's
                    layer[destination] = layer[source]


@dataclass
class NativeStateView(StateView[Floats]):
    cache: NativeStates
    metadata: StateMetadata

    def convolve(self, layer: int, out: Floats, x: Floats, filters: Filters) -> None:
        self.cache.kernels.convolve(out, x, *filters, self.cache.inputs[layer], *self.metadata)

    def scan(
        self,
        layer: int,
        out: Floats,
        queries: Floats,
        keys: Floats,
        values: Floats,
        steps: Floats,
        betas: Floats | None,
        params: ScanParams,
    ) -> None:
        states = self.cache.matrices[layer]
        self.cache.kernels.scan(out, queries, keys, values, steps, betas, *params, states, *self.metadata)
