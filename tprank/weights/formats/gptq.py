"""GPTQ's layouts: `qweight` is int32 [inputs / 8, outputs], and a word is filled from its lowest nibble up."""

import numpy as np

from tprank.kernels.interface import Stored
from tprank.weights.formats.published import PublishedWeight, nibbles


class GptqWeight(PublishedWeight):
    NIBBLE_OF_OUTPUT = np.arange(8)

    @staticmethod
    def packed_shape(outputs: int, inputs: int) -> tuple[int, int]:
        return -(-inputs // 8), outputs

    def unpack_codes(self, outputs: range) -> Stored:
        return nibbles(self.qweight.read_columns(outputs).T)[:, : self.shape[1]]

    def unpack_zeros(self, words: Stored) -> Stored:
        if self.scheme.zeros_less_one == "word":
            return nibbles(words + np.uint32(0x11111111))
        return (nibbles(words) + np.uint8(self.scheme.zeros_less_one == "nibble")) & 15
