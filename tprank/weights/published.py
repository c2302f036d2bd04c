"""A linear layer of an AWQ or GPTQ checkpoint. For K inputs, N outputs and S groups its tensors are:

    qweight   int32, eight codes each: AWQ [K, N / 8], GPTQ [K / 8, N]
    qzeros    int32 [S, N / 8]
    scales    [S, N]
    g_idx     int32 [K], each input's group; GPTQ only

A weight is scale * (code - zero). GPTQ fills an int32 from its lowest nibble up; AWQ puts the even outputs first.
"""

from dataclasses import dataclass

import numpy as np

from tprank.batch import Floats, Ints
from tprank.errors import StartupError
from tprank.kernels.codes import Codes
from tprank.kernels.interface import GROUP, ZERO_STEPS, Stored, groups_for
from tprank.kernels.tensors import widen
from tprank.weights.checkpoint import Checkpoint
from tprank.weights.schemes import Scheme
from tprank.weights.tensors import Tensor

NIBBLE_OF_OUTPUT = {"awq": np.array([0, 4, 1, 5, 2, 6, 3, 7]), "gptq": np.arange(8)}


@dataclass(frozen=True, eq=False)
class PublishedWeight:
    """Stands in for a tensor [outputs, inputs], whose type is the method's name."""

    name: str
    shape: tuple[int, int]
    scheme: Scheme
    qweight: Tensor
    qzeros: Tensor
    scales: Tensor
    span: int  # groups of 32 inputs to a scale
    order: Ints | None  # the inputs, group by group; None if they already are

    @classmethod
    def find(cls, checkpoint: Checkpoint, name: str, outputs: int, inputs: int) -> "PublishedWeight":
        scheme = checkpoint.scheme
        if scheme is None:
            raise StartupError(f"{name} is quantised, but config.json has no quantization_config that says how")
        size = min(scheme.group_size or inputs, inputs)
        groups, words = -(-inputs // size), -(-outputs // 8)
        packed = (inputs, words) if scheme.method == "awq" else (-(-inputs // 8), outputs)
        qweight = checkpoint.integers(f"{name}.qweight", *packed)
        qzeros = checkpoint.integers(f"{name}.qzeros", groups, words)
        scales = checkpoint.tensor(f"{name}.scales", groups, outputs)
        order = None
        if scheme.ordered or checkpoint.find(f"{name}.g_idx"):
            order = _order(checkpoint.integers(f"{name}.g_idx", inputs), size)
        return cls(qweight.name, (outputs, inputs), scheme, qweight, qzeros, scales, groups_for(size), order)

    @property
    def dtype(self) -> str:
        return self.scheme.method

    def read_codes(self, outputs: range) -> Codes:
        """Consecutive outputs, with their inputs in `order`."""
        inputs = self.shape[1]
        words = range(outputs.start // 8, -(-outputs.stop // 8))
        offsets = np.arange(outputs.start, outputs.stop) - 8 * words.start
        places = offsets // 8 * 8 + NIBBLE_OF_OUTPUT[self.scheme.method][offsets % 8]
        if self.scheme.method == "awq":
            columns = np.ascontiguousarray(self.qweight.read_columns(words).T).view(np.uint32)
            stored = np.stack([(columns >> 4 * nibble).astype(np.uint8) & 15 for nibble in range(8)], axis=1)
            stored = stored.reshape(-1, inputs)[places]
        else:
            stored = _nibbles(self.qweight.read_columns(outputs).T)[:, :inputs]
        values = np.zeros((len(outputs), groups_for(inputs) * GROUP), np.uint8)
        values[:, :inputs] = stored if self.order is None else stored.take(self.order, axis=1)

        scales = widen(self.scales.read_columns(outputs)).T
        if not (np.abs(scales) <= np.finfo(np.float16).max).all():
            raise StartupError(f"{self.scales.name} has values that are not finite, or too large for float16")
        return Codes(values, scales.astype(np.float16), self._zeros(words)[:, places].T * np.uint8(ZERO_STEPS))

    def _zeros(self, words: range) -> Stored:
        """The zero points [groups, 8 words], in the order of their nibbles."""
        packed = self.qzeros.read_columns(words).view(np.uint32)
        if self.scheme.zeros_less_one == "word":
            return _nibbles(packed + np.uint32(0x11111111))
        return (_nibbles(packed) + np.uint8(self.scheme.zeros_less_one == "nibble")) & 15

    def read(self, rows: range) -> Floats:
        """Consecutive outputs, dequantised."""
        weights = self.read_codes(rows).weights(self.span)[:, : self.shape[1]]
        return weights if self.order is None else weights.take(np.argsort(self.order), axis=1)


def _nibbles(words: Stored) -> Stored:
    """From 32-bit words [rows, n] to uint8 [rows, 8 n], the lowest nibble first."""
    octets = np.ascontiguousarray(words).view(np.uint8).astype(np.uint16)
    return ((octets | octets << 4) & 0x0F0F).view(np.uint8)


def _order(g_idx: Tensor, size: int) -> Ints | None:
    groups = g_idx.read()
    order, plain = np.argsort(groups, kind="stable"), np.arange(len(groups)) // size
    if not np.array_equal(groups[order], plain):
        raise StartupError(f"{g_idx.name} doesn't divide the inputs into groups of {size}, as config.json says it does")
    return None if np.array_equal(groups, plain) else order.astype(np.int32)
