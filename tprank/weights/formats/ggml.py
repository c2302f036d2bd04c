"""ggml's blocks, as GGUF files have them, unpacked into codes and held exactly.

A block is 32 inputs of one output, or 256 in a K-quant, in which each group has whole-number sub-scales.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tprank.errors import StartupError
from tprank.kernels.codes import Codes, Coding, Factor, scale_values
from tprank.kernels.interface import Kernels, Stored
from tprank.weights.formats.coded import CodedFormat
from tprank.weights.matrix import Matrix
from tprank.weights.views import View


def _nibbles(octets: Stored, run: int) -> Stored:
    """Of each `run` of bytes the low nibbles, and then the high ones."""
    runs = octets.reshape(len(octets), -1, run)
    return np.concatenate([runs & 15, runs >> 4], axis=2).reshape(len(octets), -1)


def _bit_fields(octets: Stored, width: int) -> Stored:
    """Of each 32 bytes the lowest `width` bits, then the next, and so on."""
    shifts = np.arange(0, 8, width, dtype=np.uint8)[:, None]
    return (octets.reshape(len(octets), -1, 1, 32) >> shifts & (1 << width) - 1).reshape(len(octets), -1)


def _q8(blocks: Stored) -> Codes:
    return Codes(Coding.INT8, blocks["codes"].reshape(len(blocks), -1), blocks["scale"])


def _mxfp4(blocks: Stored) -> Codes:
    return Codes(Coding.FP4, _nibbles(blocks["low"], 16), blocks["scale"])


def _q4_or_q5(blocks: Stored) -> Codes:
    coding, values, names = Coding.INT4, _nibbles(blocks["low"], 16), blocks.dtype.names or ()
    if "high" in names:
        coding = Coding.INT5
        values |= np.unpackbits(blocks["high"].reshape(len(blocks), -1), axis=1, bitorder="little") << 4
    return Codes(coding, values, blocks["scale"], minima=blocks["minimum"] if "minimum" in names else None)


def _q4_or_q5_k(blocks: Stored) -> Codes:
    coding, values = Coding.INT4, _nibbles(blocks["low"], 32)
    if "high" in (blocks.dtype.names or ()):
        coding = Coding.INT5
        values |= _bit_fields(blocks["high"], 1) << 4
    # Eight sub-scales and eight sub-minima, of 6 bits each. The first four of each kind have a byte to themselves,
    # whose two spare bits top up the nibbles of the other four.
    scales, minima, shared = np.moveaxis(blocks["factors"], 2, 0)
    sub_scales, sub_minima = (
        np.concatenate([first & 63, nibbles | first >> 6 << 4], axis=2).reshape(len(blocks), -1).view(np.int8)
        for first, nibbles in ((scales, shared & 15), (minima, shared >> 4))
    )
    return Codes(
        coding, values, blocks["scale"], minima=-blocks["minimum"], sub_scales=sub_scales, sub_minima=sub_minima
    )


def _q6_k(blocks: Stored) -> Codes:
    values = _nibbles(blocks["low"], 64) | _bit_fields(blocks["high"], 2) << 4
    return Codes(Coding.INT6, values, blocks["scale"], sub_scales=blocks["factors"].reshape(len(blocks), -1))


class _BlockType(NamedTuple):
    fields: list[Any]  # of a block, as NumPy's structured types take them
    unpack: Callable[[Stored], Codes]
    coding: Coding
    span: int = 1
    factors: tuple[Factor, ...] = ()


_SCALE, _MINIMUM, _LOW, _HIGH = ("scale", "<f2"), ("minimum", "<f2"), ("low", "u1", 16), ("high", "u1", 4)
_K_HEAD, _K_LOW = [_SCALE, _MINIMUM, ("factors", "u1", (3, 4))], ("low", "u1", 128)
_K_FACTORS: tuple[Factor, ...] = ("minima", "sub_scales", "sub_minima")

HELD = {
    "Q8_0": _BlockType([_SCALE, ("codes", "i1", 32)], _q8, Coding.INT8),
    "Q4_0": _BlockType([_SCALE, _LOW], _q4_or_q5, Coding.INT4),
    "Q4_1": _BlockType([_SCALE, _MINIMUM, _LOW], _q4_or_q5, Coding.INT4, factors=("minima",)),
    "Q5_0": _BlockType([_SCALE, _HIGH, _LOW], _q4_or_q5, Coding.INT5),
    "Q5_1": _BlockType([_SCALE, _MINIMUM, _HIGH, _LOW], _q4_or_q5, Coding.INT5, factors=("minima",)),
    "Q4_K": _BlockType([*_K_HEAD, _K_LOW], _q4_or_q5_k, Coding.INT4, 8, _K_FACTORS),
    "Q5_K": _BlockType([*_K_HEAD, ("high", "u1", 32), _K_LOW], _q4_or_q5_k, Coding.INT5, 8, _K_FACTORS),
    "Q6_K": _BlockType(
        [_K_LOW, ("high", "u1", 64), ("factors", "i1", 16), _SCALE], _q6_k, Coding.INT6, 8, ("sub_scales",)
    ),
    "MXFP4": _BlockType([("scale", "u1"), _LOW], _mxfp4, Coding.FP4),
}
"""The types that the integer kernel takes. The `gguf` package widens the others."""


@dataclass(frozen=True)
class GgmlFormat(CodedFormat):
    """Its name is a key of HELD."""

    @classmethod
    def of(cls, blocks: View) -> "GgmlFormat | None":
        if blocks.block_type not in HELD:
            return None
        return cls.named(blocks.block_type, b"" if blocks.order is None else blocks.order.tobytes())

    @classmethod
    def named(cls, name: str, order: bytes = b"") -> "GgmlFormat":
        fields, _, coding, span, factors = HELD[name]
        return cls(name, coding, span, np.dtype(fields)["scale"], order, factors)

    def read(self, matrix: Matrix, kernels: Kernels) -> Iterator[tuple[slice, Codes]]:
        stored, kind = matrix.blocks, HELD[self.name]
        assert stored
        for chunk, outputs in matrix.runs():
            codes = kind.unpack(np.ascontiguousarray(stored.read_blocks(outputs)).view(np.dtype(kind.fields)))
            if not all(
                np.isfinite(scale_values(each)).all() for each in (codes.scales, codes.minima) if each is not None
            ):
                raise StartupError(f"{matrix.weight.name} has scales that are not finite: download the file again")
            yield chunk, codes
