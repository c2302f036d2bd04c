"""Where each row of a step is, in its sequence and in the cache."""

from dataclasses import dataclass

import numpy as np

from tprank.batch import BLOCK_TOKENS, Ints


@dataclass(frozen=True)
class AttentionMetadata:
    """The rows of a sequence are next to each other."""

    positions: Ints  # [T]
    reach: Ints  # [T]: the last position that a row sees
    sequences: Ints  # [T]: indices into `tables`, ascending
    slots: Ints  # [T]: where a row's key and value are stored
    tables: Ints  # [S, blocks], padded with zeros

    @classmethod
    def causal(cls, positions: Ints, starts: Ints, tables: Ints) -> "AttentionMetadata":
        """Each row sees itself and what came before."""
        sequences = _owners(starts)
        blocks, places = np.divmod(positions, BLOCK_TOKENS)
        return cls(positions, positions, sequences, tables[sequences, blocks] * BLOCK_TOKENS + places, tables)

    @classmethod
    def whole(cls, starts: Ints, tables: Ints | None = None) -> "AttentionMetadata":
        """Each row sees all of its sequence, which is all here. Without `tables` they fill the first blocks."""
        lengths, sequences = np.diff(starts), _owners(starts)
        if tables is None:
            counts = -(-lengths // BLOCK_TOKENS)
            pages = np.arange(counts.max())
            tables = np.where(pages < counts[:, None], (counts.cumsum() - counts)[:, None] + pages, 0).astype(np.int32)
        positions = np.arange(starts[-1], dtype=np.int32) - starts[sequences]
        return cls.causal(positions, starts, tables).seeing(tables, lengths)

    def seeing(self, tables: Ints, lengths: Ints) -> "AttentionMetadata":
        """The same rows, which now see the first `lengths[sequence]` positions of `tables[sequence]`."""
        return AttentionMetadata(self.positions, lengths[self.sequences] - 1, self.sequences, self.slots, tables)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, rows: Ints) -> "AttentionMetadata":
        return AttentionMetadata(
            self.positions[rows], self.reach[rows], self.sequences[rows], self.slots[rows], self.tables
        )


def _owners(starts: Ints) -> Ints:
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
