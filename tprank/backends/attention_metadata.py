"""Where each row of a forward pass lies, in its sequence and in the KV cache."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tprank.batch import BLOCK_TOKENS, Ints


@dataclass(frozen=True)
class AttentionMetadata:
    """T rows of S sequences, for one cache group. The rows of a sequence are next to each other."""

    positions: Ints  # [T]
    reach: Ints  # [T]: the last position that a row sees
    sequences: Ints  # [T]: indices into `block_tables`, ascending
    slot_mapping: Ints  # [T]: where a row's key and value are stored
    block_tables: Ints  # [S, blocks], padded with zeros
    window: int = 0  # if there is one, the tables' entries for what lies further back from a row mean nothing

    @classmethod
    def causal(cls, positions: Ints, starts: Ints, block_tables: Ints, window: int = 0) -> Self:
        """Rows that each see themselves and what came before."""
        sequences = _owners(starts)
        blocks, offsets = np.divmod(positions, BLOCK_TOKENS)
        slots = block_tables[sequences, blocks] * BLOCK_TOKENS + offsets
        return cls(positions, positions, sequences, slots, block_tables, window)

    @classmethod
    def bidirectional(cls, starts: Ints, block_tables: Ints | None = None) -> Self:
        """Rows that each see all of their sequence, which is all here. Without tables they fill the first blocks."""
        lengths = np.diff(starts)
        if block_tables is None:
            counts = -(-lengths // BLOCK_TOKENS)
            pages = np.arange(counts.max())
            firsts = counts.cumsum() - counts
            block_tables = np.where(pages < counts[:, None], firsts[:, None] + pages, 0).astype(np.int32)
        positions = np.arange(starts[-1], dtype=np.int32) - starts[_owners(starts)]
        return cls.causal(positions, starts, block_tables).seeing(block_tables, lengths)

    def seeing(self, block_tables: Ints, lengths: Ints) -> Self:
        """The same rows, which now see the first `lengths[sequence]` positions of `block_tables[sequence]`."""
        return replace(self, reach=lengths[self.sequences] - 1, block_tables=block_tables)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Ints) -> Self:
        by_row = (self.positions, self.reach, self.sequences, self.slot_mapping)
        positions, reach, sequences, slots = (array[rows] for array in by_row)
        return type(self)(positions, reach, sequences, slots, self.block_tables, self.window)


def _owners(starts: Ints) -> Ints:
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
