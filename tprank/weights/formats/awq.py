"""AWQ's GEMM layout: `qweight` is int32 [inputs, outputs / 8], and a word has its even outputs first."""

import numpy as np

from tprank.kernels.interface import Stored
from tprank.weights.formats.published import PublishedWeight


class AwqWeight(PublishedWeight):
    NIBBLE_OF_OUTPUT = np.array([0, 4, 1, 5, 2, 6, 3, 7])

    @staticmethod
    def packed_shape(outputs: int, inputs: int) -> tuple[int, int]:
        return inputs, -(-outputs // 8)

    def unpack_codes(self, outputs: range) -> Stored:
        words, indices = self.locate(outputs)
        columns = np.ascontiguousarray(self.qweight.read_columns(words).T).view(np.uint32)
        codes = np.stack([(columns >> 4 * nibble).astype(np.uint8) & 15 for nibble in range(8)], axis=1)
        return codes.reshape(-1, self.shape[1])[indices]
